"""The JSON keys of stored structs are permanent: after a rename, a stored field silently reads as its default."""

import pytest
from msgspec.inspect import type_info

from nextpick.experiments.online_metrics import OnlineMetrics
from nextpick.releases.manifest import ComponentSpec, DataRange, Manifest, SearchPlan
from nextpick.releases.rollouts import CanaryConfig, ReleaseStatus, RolloutState, TrainingAttempt
from nextpick.storage.erasures import Erasure
from nextpick.storage.history_log import CopiedRange, HistoryEntry, HistoryState, ImportRecord, Part
from nextpick.streams.ingest.feedback_consumer import FeedbackRecord, Heartbeat

# In field order. Add the key of a new field here; never change or remove one.
STORED_KEYS = {
    Manifest: "format id feed parts combine switch_on switch_at params data parent origin metrics checksums "
    "user_key_id omits_user_rows scrubbed_erasure_count revision revision_directory revised_files",
    ComponentSpec: "models weight retrieves search limits positive_from metadata_inputs user_embeddings",
    DataRange: "events start end history_entry erasures",
    SearchPlan: "method depths hops adds_frequent_items count floor exact overlap recall_change",
    RolloutState: "format number at releases earlier trial held trained_through last_trained_params",
    ReleaseStatus: "state reason metrics attempts",
    TrainingAttempt: "start passed reason metrics",
    CanaryConfig: "number percent began deadline",
    HistoryEntry: "format added removed offsets lost imported removed_import prefix topic_aliases copied_ranges "
    "erasure_count snapshot",
    HistoryState: "entry_number parts offsets lost imports prefix topic_aliases copied_ranges erasure_count",
    Part: "name events start end timed entry first_entry offset_ranges",
    ImportRecord: "checksum reading file_name entry",
    CopiedRange: "start end decoder_id first_entry first_read_time unreadable_count ignored_count has_unmapped_events",
    Erasure: "format cutoff user sessions pseudonyms matched key",
    FeedbackRecord: "format tallies heartbeat",
    Heartbeat: "worker_id canaries",
    OnlineMetrics: "release role trial sessions cases hits reciprocal_ranks cases_squared hits_squared "
    "cases_times_hits published_case_count published_hit_count published_reciprocal_rank_sum "
    "popularity_case_count popularity_hit_count",
}


@pytest.mark.parametrize("struct_type", STORED_KEYS, ids=lambda struct_type: struct_type.__name__)
def test_json_keys_are_unchanged(struct_type):
    info = type_info(struct_type)
    assert [field.encode_name for field in info.fields] == STORED_KEYS[struct_type].split()
    assert not info.array_like
