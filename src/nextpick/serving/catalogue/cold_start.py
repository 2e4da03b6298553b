"""Item cold start. Each catalogue item that a release was not trained on is matched to known items, its proxies.

A new item is recommended where its proxies are, and an interaction with it counts as one with its first proxy.
That works for every model, whatever its embeddings look like. Once the item has events, the online ranker takes over.
"""

from collections.abc import Sequence
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from nextpick.features.vocabulary import VocabularyIndex
from nextpick.serving.catalogue.item_groups import ItemGroups
from nextpick.serving.catalogue.release_catalogue import ReleaseCatalogue
from nextpick.serving.catalogue.text_similarity import TextSimilarityIndex
from nextpick.serving.catalogue.vector_similarity import VectorSearch
from nextpick.utils.arrays import Ints, Mask

MAX_PROXIES = 8
MAX_MATCHED_ITEMS = 10_000  # the newest; the others wait for the next training round
INDEXING_BATCH_SIZE, MATCHING_BATCH_SIZE = 500, 20  # a few milliseconds of work
VECTOR_QUERY_COUNT = 64  # the new items that share one scan of the known items' vectors


class ExplorationItems(NamedTuple):
    """New items to explore, as indices into `item_ids`. Index 0 means none."""

    item_ids: Sequence[str]
    by_proxy: Ints  # by the release's item index
    unmatched: int  # an item that has no proxy


NO_EXPLORATION_ITEMS = ExplorationItems((), np.zeros(0, np.int64), 0)


class ColdStartItems:
    def __init__(self, index: VocabularyIndex, catalogue: ReleaseCatalogue, groups: ItemGroups) -> None:
        self._index, self._catalogue, self._similarity = index, catalogue, TextSimilarityIndex(catalogue)
        self._groups, self.version = groups, 0
        self._synced_version, self._unsynced_release_rows = 0, catalogue.release_rows
        self._proxies: dict[str, Sequence[int]] = {}  # by item id; [0] for an unmatched item
        self._published_ids = [""]
        self._published_rows = np.zeros(1, np.int64)  # the catalogue row of each of `_published_ids`
        # For each pair of a proxy and a new item: the proxy's item index, and the index into `_published_ids`.
        self._pair_proxies = self._pair_items = np.zeros(0, np.int64)
        self._unpublished_count = 0
        self._pending_rows: dict[int, None] = {}
        self._unmatched_rows: set[int] = set()
        self._vector_search: VectorSearch | None = None
        self._searched_rows: set[int] = set()  # by a vector search that is complete or running
        self._synced_vector_version = 0
        self._text_queue: dict[int, None] = {}  # rows that have no match by vector
        self._random = np.random.default_rng(0)

    @property
    def has_items(self) -> bool:
        return bool(len(self._pair_items))

    @property
    def _item_indices(self) -> Ints:
        """The release's item index of each catalogue row."""
        return self._groups.release_rows.item_indices

    def sync_with_catalogue(self) -> None:
        self._groups.sync_with_catalogue()
        topic, release_rows = self._catalogue.topic, self._unsynced_release_rows
        if self._synced_version == topic.text_version and not len(release_rows):
            return
        changed = np.concatenate(
            [self._catalogue.drop_listed_rows(release_rows), topic.find_text_changes(self._synced_version)]
        )
        self._synced_version, self._unsynced_release_rows = topic.text_version, release_rows[:0]
        if self._item_indices[changed].any():
            # A known item may now be similar to an unmatched one, or nearer to a new item's vector than its proxies.
            stale_rows, self._unmatched_rows = self._unmatched_rows, set()
            if self._synced_vector_version != topic.vector_version:
                stale_rows, self._searched_rows = stale_rows | self._searched_rows, set()
            self._pending_rows = dict.fromkeys(stale_rows) | self._pending_rows
        self._synced_vector_version = topic.vector_version
        # A new variant of a known product needs no proxy, because it counts as that product.
        is_new = (self._item_indices[changed] == 0) & ~self._groups.has_known_member(changed)
        self._pending_rows |= dict.fromkeys(changed[is_new][-MAX_MATCHED_ITEMS:].tolist())

    def match_pending_items(self) -> bool:
        """Do a few milliseconds of matching, newest item first. Return True while more items are pending."""
        self.sync_with_catalogue()
        if self._pending_rows and not self._vector_search:
            self._start_vector_search()
        if self._vector_search:
            self._advance_vector_search(self._vector_search)
        if self._text_queue:
            self._match_by_text()
        is_pending = bool(self._pending_rows or self._vector_search or self._text_queue)
        # Publishing costs time for every item matched so far, so a long queue is published in large steps.
        if self._unpublished_count and (not is_pending or self._unpublished_count > len(self._proxies) // 4):
            self._publish_matches()
        return is_pending

    def sample_exploration_items(self, eligible_mask: Mask) -> ExplorationItems:
        """Draw, for each known item, one of the eligible new items whose proxy it is."""
        pairs = self._random.permutation(np.flatnonzero(eligible_mask[self._published_rows][self._pair_items]))
        by_proxy = np.zeros(len(self._groups.release_rows.catalogue_rows), np.int64)
        by_proxy[self._pair_proxies[pairs]] = self._pair_items[pairs]
        unmatched, by_proxy[0] = int(by_proxy[0]), 0
        return ExplorationItems(self._published_ids, by_proxy, unmatched)

    def _start_vector_search(self) -> None:
        """Move the newest pending rows to a vector search if they have a vector, or else to the text queue."""
        rows = np.array(
            [self._pending_rows.popitem()[0] for _ in range(min(VECTOR_QUERY_COUNT, len(self._pending_rows)))]
        )
        has_vector = self._catalogue.get_vectors(rows)["dim"] > 0
        self._text_queue |= dict.fromkeys(rows[~has_vector].tolist())
        for row in rows[has_vector].tolist():
            self._text_queue.pop(row, None)
            self._searched_rows.add(row)
        if has_vector.any():
            known_rows = np.flatnonzero(self._item_indices > 0)
            self._vector_search = VectorSearch(self._catalogue, rows[has_vector].tolist(), known_rows, MAX_PROXIES)

    def _advance_vector_search(self, search: VectorSearch) -> None:
        if not search.scan_batch():
            return
        self._vector_search = None
        for row, similar_rows in search.iter_results():
            if len(similar_rows):
                self._set_similar_rows(row, similar_rows)
            else:
                self._text_queue[row] = None

    def _match_by_text(self) -> None:
        if self._similarity.update_index(INDEXING_BATCH_SIZE):
            is_known = self._item_indices > 0
            for row in list(islice(self._text_queue, MATCHING_BATCH_SIZE)):
                del self._text_queue[row]
                self._set_similar_rows(row, self._similarity.find_similar_rows(row, is_known, MAX_PROXIES))

    def _set_similar_rows(self, row: int, similar_rows: Ints) -> None:
        """Make `similar_rows` the proxies of `row`. If its new metadata matches nothing, it keeps its proxies."""
        item_id = self._catalogue.item_ids[row]
        if proxies := self._item_indices[similar_rows].tolist():
            self._set_proxies(item_id, proxies)
        elif item_id not in self._index.proxy_item_indices:
            self._unmatched_rows.add(row)
            self._proxies[item_id] = [0]
            self._unpublished_count += 1

    def _set_proxies(self, item_id: str, proxies: list[int]) -> None:
        self._proxies[item_id], self._index.proxy_item_indices[item_id] = proxies, proxies[0]
        self._unmatched_rows.discard(self._catalogue.rows[item_id])
        self._unpublished_count += 1
        if len(self._proxies) > 2 * MAX_MATCHED_ITEMS:
            self._evict_oldest_matches()

    def _evict_oldest_matches(self) -> None:
        """Keep the MAX_MATCHED_ITEMS that were listed last."""
        rows = self._catalogue.rows
        for item_id in sorted(self._proxies, key=rows.__getitem__)[:-MAX_MATCHED_ITEMS]:
            del self._proxies[item_id]
            self._index.proxy_item_indices.pop(item_id, None)
            self._unmatched_rows.discard(row := rows[item_id])
            self._searched_rows.discard(row)

    def _publish_matches(self) -> None:
        self._evict_oldest_matches()
        self._published_ids = ["", *self._proxies]
        self._published_rows = np.array([self._catalogue.rows.get(item_id, 0) for item_id in self._published_ids])
        self._pair_proxies = np.fromiter(chain.from_iterable(self._proxies.values()), np.int64)
        self._pair_items = np.repeat(np.arange(1, len(self._published_ids)), list(map(len, self._proxies.values())))
        self._unpublished_count = 0
        self.version += 1
