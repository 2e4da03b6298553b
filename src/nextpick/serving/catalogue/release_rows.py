"""The correspondence between a release's item indices and the catalogue's rows."""

import numpy as np

from nextpick.features.vocabulary import VocabularyIndex


class ReleaseRows:
    """Both arrays have 0 for an item that the other side lacks. With no `index`, every row has the item index 0."""

    def __init__(self, index: VocabularyIndex | None, row_item_ids: list[str]) -> None:
        """`row_item_ids` is the catalogue's own list, which only grows."""
        self._index, self._row_item_ids = index, row_item_ids
        self.catalogue_rows = np.zeros(len(index.vocabulary.items) + 1 if index else 1, np.int64)  # by item index
        self.item_indices = np.zeros(1, np.int64)  # by catalogue row

    def add_new_rows(self) -> None:
        if not (item_ids := self._row_item_ids[len(self.item_indices) :]):
            return
        added = self._index.get_item_indices(item_ids) if self._index else np.zeros(len(item_ids), np.int64)
        self.catalogue_rows[added] = np.arange(len(self.item_indices), len(self._row_item_ids))
        self.catalogue_rows[0], self.item_indices = 0, np.concatenate([self.item_indices, added])
