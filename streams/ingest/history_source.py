"""Identifies the Kafka topic that a history is copied from, and the label under which its offsets are stored."""

from collections.abc import Sequence
from zlib import crc32

from nextpick.config.settings import Settings
from nextpick.errors import NextpickError
from nextpick.storage.history_log import HistoryState
from nextpick.streams.kafka.topic_metadata import format_topic_label


def check_prefix(state: HistoryState, topic: str, settings: Settings) -> None:
    """Raise if the history belongs to another deployment, whose events those of `topic` would be mixed with."""
    copied_topics = list(dict.fromkeys(name.rpartition("@")[0] for name in state.offsets))
    if state.prefix:
        owner = f"the prefix {state.prefix}"
        is_same_deployment = state.prefix == settings.prefix or topic in copied_topics[-1:]
    else:  # Format 1 did not record the prefix.
        owner = f"the topic {', '.join(copied_topics)}"
        is_same_deployment = not copied_topics or not {topic, f"{settings.prefix}.events"}.isdisjoint(copied_topics)
    if not is_same_deployment:
        raise NextpickError(
            f"The history in {settings.store} belongs to {owner}, so the events of {topic} were not copied to it. "
            f"Give each prefix its own store. If this deployment was renamed, run: "
            f"nextpick history set-prefix {settings.prefix}"
        )


def resolve_topic_label(state: HistoryState, topic: str, topic_id_hash: int, end_offsets: Sequence[int]) -> str:
    """Return the label of the stored offsets of `topic`, given its current `topic_id_hash` and `end_offsets`.

    A new hash means a recreated topic, except where the brokers have started or stopped reporting topic ids.
    """
    reported_label = format_topic_label(topic, topic_id_hash)
    stored_labels = [name.rpartition(":")[0] for name in state.offsets if name.rpartition("@")[0] == topic]
    if not stored_labels:
        return reported_label
    last_label = stored_labels[-1]
    # A broker without topic ids reports either none or a zero id. `describe_topics` hashes the name or that id.
    labels_without_id = {format_topic_label(topic, crc32(source) >> 1) for source in (topic.encode(), bytes(16))}
    if reported_label in labels_without_id:
        return last_label
    if reported_label in stored_labels or reported_label in state.topic_aliases:
        return state.topic_aliases.get(reported_label, reported_label)
    is_first_id = last_label in labels_without_id and last_label not in state.topic_aliases.values()
    are_in_range = all(state.offsets.get(f"{last_label}:{index}", 0) <= end for index, end in enumerate(end_offsets))
    return last_label if is_first_id and are_in_range else reported_label
