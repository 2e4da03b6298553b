import random
from math import inf
from unittest.mock import patch

import numpy as np
import pytest

from nextpick.config.event_types import EventTypes
from nextpick.features.user_history import MAX_HISTORY_LENGTH
from nextpick.features.vocabulary import SiblingIndices, Vocabulary, VocabularyIndex
from nextpick.releases.artifacts import ArtifactBundle
from nextpick.serving.batches import RecommendationQuery
from nextpick.serving.encoders import history_events
from nextpick.serving.encoders.user_histories import SeenItems, UserHistoryTable
from nextpick.sessions.archive import encode_archive
from nextpick.sessions.session import PackedInteractions, pack_interactions
from nextpick.storage.object_store import CorruptDataError
from tests.support.synthetic_events import make_interaction

ITEM_IDS = [f"item-{number}" for number in range(1, 1201)]  # Each number is the item's index.
DEFAULT_RATING, RATING_RANGE = 4, (0, 6)
LEVELS = {"view": 1, "cart": 2, "purchase": 3, "dislike": 0, "impression": 0}


def create_table(stored_history=(), has_ratings=False):
    """`stored_history` is the pairs of an item index and a value of the user `known`, newest first."""
    users = [VocabularyIndex(Vocabulary([], [], [], False)).hash_user_id("known")]
    vocabulary = Vocabulary(ITEM_IDS, [], [], False, users, has_ratings=has_ratings, default_rating=DEFAULT_RATING)
    files, index = ArtifactBundle(), VocabularyIndex(vocabulary)
    files.write_array("starts.npy", np.array([0, 0, len(stored_history)]))
    files.write_array("items.npy", np.array([item for item, _ in stored_history], np.int32))
    files.write_array("values.npy", np.array([value for _, value in stored_history], np.float32))
    return UserHistoryTable(files, index, np.array(["", *ITEM_IDS], object), RATING_RANGE, EventTypes(), "user"), index


def make_stream_query(profile, cache_row=1, **fields):
    packed = PackedInteractions(pack_interactions(profile), len(profile))
    return RecommendationQuery((), "known", packed, cache_row=cache_row, **fields)


def make_views(*items):
    return [make_interaction(f"item-{item}") for item in items]


def build_histories(table, *queries):
    [(_, histories)] = table.iter_histories(queries, len(queries), max_entries=1 << 20)
    return histories


def merge_history(interactions, stored_history, has_ratings):
    """The reference: an item's latest plausible rating, or else its highest level."""
    interactions = [each for each in interactions if each.event_type != "impression"]
    history = dict.fromkeys((each.item_id for each in reversed(interactions)), -inf)
    history |= {f"item-{item}": value for item, value in stored_history}
    for each in (each for each in interactions if LEVELS[each.event_type]):
        if not has_ratings:
            history[each.item_id] = max(history[each.item_id], LEVELS[each.event_type])
        elif each.rating is not None and RATING_RANGE[0] <= each.rating <= RATING_RANGE[1]:
            history[each.item_id] = each.rating
        elif history[each.item_id] == -inf:
            history[each.item_id] = DEFAULT_RATING
    return [(item_id, value) for item_id, value in history.items() if value != -inf]


@pytest.mark.parametrize("has_ratings", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_cached_histories_equal_the_reference(seed, has_ratings):
    rng, profiles = random.Random(seed), {row: [] for row in (1, 2, 3)}
    stored_history = [(item, rng.choice([1, 2, 3, -inf])) for item in rng.sample(range(1, 30), 8)]
    table, _ = create_table(stored_history, has_ratings)
    for _ in range(30):
        queries = []
        for row in rng.choices(list(profiles), k=rng.randint(1, 8)):
            item_id, profile = rng.choice([*ITEM_IDS[:30], "new-1", "new-2"]), profiles[row]
            added = make_interaction(
                item_id, event_type=rng.choice(list(LEVELS)), rating=rng.choice([None, 2.5, 5, 99])
            )
            # Most events are appended. The others are late, or follow an eviction.
            profile.insert(len(profile) if rng.random() < 0.8 else rng.randint(0, len(profile)), added)
            del profile[: rng.choice([0] * 20 + [3])]
            queries.append(make_stream_query(profile, row))
        actual = [list(history.items()) for history in build_histories(table, *queries)]
        assert actual == [merge_history(query.profile, stored_history, has_ratings) for query in queries]


def test_appended_event_is_all_that_is_decoded():
    table, _ = create_table()
    build_histories(table, make_stream_query(make_views(*range(1, 200))))
    with patch.object(history_events, "unpack_interactions", wraps=history_events.unpack_interactions) as unpack:
        [history] = build_histories(table, make_stream_query(make_views(*range(1, 201))))
    assert len(history) == 200 and [call.args[1] for call in unpack.call_args_list] == [1]


def test_cache_stays_within_its_limit(monkeypatch):
    monkeypatch.setattr("nextpick.serving.encoders.user_histories.MAX_CACHE_BYTES", 10_000)
    table, _ = create_table()
    for row in range(1, 200):
        assert list(build_histories(table, make_stream_query(make_views(f"new-{row}"), row))[0]) == [f"item-new-{row}"]
        assert table.cache.size_bytes < 11_000


def test_evicted_row_leaves_nothing_in_the_cache():
    table, _ = create_table()
    for length in 3, 4, 2:
        archives = [encode_archive(make_views(*range(10, 10 + length)))]
        build_histories(table, make_stream_query(make_views(*range(1, length)), archives=archives))
    table.cache.evict_row(1)
    assert table.cache.size_bytes == 0


def test_seen_items_include_archived_negative_and_unknown_items():
    profile = [*make_views(1, "new"), *(make_interaction(f"item-{name}", event_type=name) for name in list(LEVELS)[3:])]
    query = make_stream_query(profile, archives=[encode_archive(make_views(2))])
    histories = build_histories(create_table([(3, 1)])[0], query)
    [seen] = SeenItems(histories, [["other"]])
    assert set(seen) == {"item-1", "item-new", "item-dislike", "item-2", "item-3", "other"}
    assert list(histories[0]) == ["item-new", "item-1", "item-3"]


def test_cached_history_follows_new_proxies_and_groups():
    (table, index), profile = create_table(), [*make_views("new", 1), make_interaction("item-2", event_type="cart")]

    def list_inputs():
        batch = table.build_batch(build_histories(table, make_stream_query([*profile, *make_views(3)])), None)
        return list(zip(batch.items[0].tolist(), batch.values[0].tolist(), strict=True))

    assert list_inputs() == [(3, 1), (2, 2), (1, 1)]
    index.proxy_item_indices["item-new"] = 9
    assert list_inputs() == [(3, 1), (2, 2), (1, 1), (9, 1)]
    index.siblings = SiblingIndices({"item-2": 1}, np.array([0, 3]))
    assert list_inputs() == [(3, 2), (1, 1), (9, 1)]


def test_models_read_only_the_newest_items():
    table, _ = create_table([(item, 1) for item in range(3, 1200)])
    batch = table.build_batch(build_histories(table, make_stream_query(make_views(2, 1))), None)
    assert batch.items.tolist() == [list(range(1, MAX_HISTORY_LENGTH + 1))]


def test_stored_item_outside_the_vocabulary_is_rejected():
    with pytest.raises(CorruptDataError, match="stored histories"):
        create_table([(len(ITEM_IDS) + 1, 1)])
