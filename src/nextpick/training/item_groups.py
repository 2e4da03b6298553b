"""What a training round takes from the live release about groups of variants."""

from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from nextpick.data.item_groups import collect_group_ids
from nextpick.features.vocabulary import Vocabulary
from nextpick.records.metadata import SideFeatures
from nextpick.releases import artifacts
from nextpick.releases.artifacts import Release
from nextpick.serving.catalogue.topic_catalogue import is_withdrawal
from nextpick.training.job import TrainingJob


def restore_withdrawn_groups(job: TrainingJob, live: Release | None) -> TrainingJob:
    """Keep each withdrawn variant in its group of `live`, so that the remaining siblings learn from its events."""
    items = job.side_features.items
    group_ids = set(collect_group_ids(items).values())
    restored = {
        item_id: {"item_id": item_id, "available": False, "group_id": member.group_id}
        for item_id, member in (live.read_merged_items() if live else {}).items()
        if member.group_id in group_ids and (item_id not in items or is_withdrawal(items[item_id]))
    }
    return replace(job, side_features=SideFeatures(items | restored, job.side_features.users)) if restored else job


def iter_session_counts(live: Release | None) -> Iterator[tuple[str, int]]:
    """Yield each item id in the vocabulary of `live`, with its number of training sessions."""
    if live:
        vocabulary = msgspec.json.decode(live.files[artifacts.VOCABULARY], type=Vocabulary)
        yield from zip(vocabulary.items, live.files.read_array(artifacts.SESSION_COUNTS)[1:].tolist(), strict=True)
