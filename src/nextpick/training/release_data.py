"""The contents of a release that derive from its data and not from a model."""

import logging

import msgspec
import numpy as np
import polars as pl
from msgspec.structs import replace

from nextpick.config.event_types import NEGATIVE_EVENT_VALUE
from nextpick.config.model_specs import get_model_spec
from nextpick.data.chunked_frames import ChunkedFrame
from nextpick.data.event_labels import EventLabels
from nextpick.data.interactions import Interactions
from nextpick.data.item_groups import add_distinct_items, count_variant_sessions
from nextpick.data.sequences import index_item_counts
from nextpick.data.session_chunks import count_sessions_by_value
from nextpick.data.vocabulary import add_side_features, build_vocabulary, count_outlier_ratings
from nextpick.evaluation.baselines import compute_trending_items
from nextpick.features.vocabulary import Vocabulary, VocabularyIndex
from nextpick.releases import artifacts
from nextpick.releases.artifacts import ArtifactBundle, Release
from nextpick.releases.manifest import DataRange
from nextpick.serving.catalogue.item_vectors import encode_item_vectors
from nextpick.serving.catalogue.topic_catalogue import trim_metadata
from nextpick.training.job import TrainingJob
from nextpick.training.recent_observations import export_recent_observations

log = logging.getLogger(__name__)


def build_job_vocabulary(
    job: TrainingJob, sessions: ChunkedFrame, labels: EventLabels, parent: Release | None
) -> Vocabulary:
    """Build the vocabulary that the job's models read. The items and users of `parent` keep their indices."""
    inherited = msgspec.json.decode(parent.files[artifacts.VOCABULARY], type=Vocabulary) if parent else None
    # Only history models need the items that have no positive event: to learn their ratings, or to withhold them.
    is_sequential = all(get_model_spec(name).is_sequential for name in job.feed.models)
    vocabulary = build_vocabulary(sessions.filter(labels.is_positive) if is_sequential else sessions, inherited)
    vocabulary = replace(vocabulary, negative_below=labels.negative_below)
    if not any(get_model_spec(name).reads_users for name in job.feed.models):
        return vocabulary
    if any(get_model_spec(name).reads_content for name in job.feed.models):
        vocabulary = replace(vocabulary, items=add_distinct_items(vocabulary.items, job.side_features.items))
    vocabulary = replace(vocabulary, users=inherited.users if inherited else [])
    user_key = parent.user_key if parent else b""
    vocabulary = add_side_features(vocabulary, sessions, job.side_features, job.settings.level_names, user_key)
    # An interaction with no rating counts as positive.
    return replace(vocabulary, default_rating=max(vocabulary.default_rating, labels.negative_below or 0))


def report_outlier_ratings(feed_name: str, sessions: ChunkedFrame, vocabulary: Vocabulary) -> dict[str, float]:
    """Log how many ratings in `sessions` are outliers, and return that count as a metric unless it is 0."""
    if not vocabulary.rating_range or not (outlier_count := count_outlier_ratings(sessions, vocabulary.rating_range)):
        return {}
    message = "Feed %s ignores %d outlier ratings outside the range %g to %g; their events count as unrated"
    log.warning(message, feed_name, outlier_count, *vocabulary.rating_range)
    return {"outlier_rating_count": outlier_count}


def compute_data_range(sessions: ChunkedFrame, erasure_count: int) -> DataRange:
    if "entry" in sessions.schema:
        times, history_entry = pl.col("moment"), sessions.select(pl.col("entry").max()).collect().max().item()
    else:
        # The time at which a file was read gives no information about when its events happened.
        times, history_entry = pl.col("moment").filter(pl.col("timestamp").is_not_null()), 0
    chunk_ranges = sessions.select(start=times.min(), end=times.max()).collect()
    start_time, end_time = chunk_ranges.select(pl.col("start").min(), pl.col("end").max()).row(0)
    return DataRange(sessions.height, start_time, end_time, history_entry, erasure_count)


def export_data_files(
    job: TrainingJob, positive_events: ChunkedFrame, interactions: Interactions | None, index: VocabularyIndex
) -> ArtifactBundle:
    """Export the files that all components share. `interactions` is None if the feed has no history model."""
    files, vocabulary = ArtifactBundle(), index.vocabulary
    files[artifacts.VOCABULARY] = msgspec.json.encode(vocabulary)
    files[artifacts.POPULAR_ITEMS] = msgspec.json.encode(compute_trending_items(positive_events))
    if job.feed.based_on == "session":
        files[artifacts.RECENT_OBSERVATIONS] = export_recent_observations(positive_events)
    files[artifacts.ITEM_METADATA] = msgspec.json.encode(list(map(trim_metadata, job.side_features.items.values())))
    if (item_vectors := encode_item_vectors(job.side_features.items.values())) is not None:
        files.write_array(artifacts.ITEM_VECTORS, item_vectors)
    if merged_items := count_variant_sessions(positive_events, job.side_features.items):
        files[artifacts.MERGED_ITEMS] = msgspec.json.encode(merged_items)
    session_counts = index_item_counts(count_sessions_by_value(positive_events, "item_id"), index)
    files.write_array(artifacts.SESSION_COUNTS, session_counts)
    if interactions is not None and vocabulary.users and job.feed.based_on == "user":
        files.add_directory(artifacts.USER_HISTORIES, _export_user_histories(interactions, vocabulary))
    return files


def _export_user_histories(data: Interactions, vocabulary: Vocabulary) -> ArtifactBundle:
    """A negative entry is stored as its low rating, or else as NEGATIVE_EVENT_VALUE, so that serving withholds it."""
    values = data.values
    if data.is_negative is not None:
        is_cancelled = data.is_negative & (values >= (vocabulary.negative_below or 0))
        values = np.where(is_cancelled, np.float32(NEGATIVE_EVENT_VALUE), values)
    starts = data.starts[: data.user_count + 2]
    files, entries = ArtifactBundle(), slice(starts[-1])
    files.write_array("starts.npy", starts)
    files.write_array("values.npy", values[entries])
    for name, indices in ("items", data.items[entries]), ("attributes", data.attributes), ("friends", data.friends):
        files.write_array(f"{name}.npy", indices.astype(np.int32))
    return files
