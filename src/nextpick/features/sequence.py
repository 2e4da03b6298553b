"""The inputs of sequence models: one row of indices for each interaction."""

from collections.abc import Sequence

import numpy as np

from nextpick.features.vocabulary import FIRST_HOUR_INDEX, FIRST_WEEKDAY_INDEX, Vocabulary, VocabularyIndex
from nextpick.utils.arrays import Ints

# The repeat distance is how many steps ago the session last had the item, or 0. The caller fills it, because it
# depends on the earlier rows. The context columns are the hour, the weekday, and then each context field.
ITEM_COLUMN, EVENT_TYPE_COLUMN, USER_COLUMN, REPEAT_DISTANCE_COLUMN, TIME_GAP_COLUMN, FIRST_CONTEXT_COLUMN = range(6)
FIRST_FIELD_COLUMN = FIRST_CONTEXT_COLUMN + 2

TIME_GAP_EDGES = np.geomspace(1, 4**10, 21)  # seconds, doubling from one second to twelve days
TIME_GAP_BIN_COUNT = len(TIME_GAP_EDGES) + 2


def get_input_width(vocabulary: Vocabulary) -> int:
    return FIRST_FIELD_COLUMN + len(vocabulary.context_fields)


def encode_interactions(
    index: VocabularyIndex,
    item_ids: Sequence[str],
    event_types: Sequence[str],
    timestamps: Sequence[float],
    contexts: Sequence[str | None],
    previous_times: Sequence[float],
    user_ids: Sequence[str | None],
) -> Ints:
    """Encode columns of interactions as [interactions, input width] indices. Times are epoch seconds, or NaN."""
    rows = np.zeros((len(item_ids), FIRST_FIELD_COLUMN + len(index.context_fields)), np.int64)
    rows[:, ITEM_COLUMN] = index.get_input_item_indices(item_ids)
    rows[:, EVENT_TYPE_COLUMN] = index.get_event_type_indices(event_types)
    if index.vocabulary.users and index.vocabulary.has_user_inputs:
        rows[:, USER_COLUMN] = index.get_user_indices(user_ids)
    if index.vocabulary.has_timestamps:
        seconds = np.array(timestamps, np.float64)
        gaps = seconds - np.array(previous_times, np.float64)
        rows[:, TIME_GAP_COLUMN] = np.where(np.isnan(gaps), 0, 1 + TIME_GAP_EDGES.searchsorted(gaps, "right"))
        has_timestamp = ~np.isnan(seconds)
        hours = (seconds[has_timestamp] // 3600).astype(np.int64)
        rows[has_timestamp, FIRST_CONTEXT_COLUMN] = FIRST_HOUR_INDEX + hours % 24
        rows[has_timestamp, FIRST_CONTEXT_COLUMN + 1] = FIRST_WEEKDAY_INDEX + hours // 24 % 7
    if index.context_fields:
        context_indices = {context: index.get_context_indices(context) for context in set(contexts)}
        rows[:, FIRST_FIELD_COLUMN:] = [context_indices[context] for context in contexts]
    return rows
