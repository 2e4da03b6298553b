"""Finds the items whose metadata is most similar to an item's."""

from math import log

import numpy as np

from nextpick.serving.catalogue.inverted_index import InvertedIndex, extract_terms
from nextpick.serving.catalogue.release_catalogue import ReleaseCatalogue
from nextpick.utils.arrays import Ints, Mask

# These bound the cost of a lookup, whatever the size of the catalogue.
MAX_TERMS = 16  # the rarest
MAX_ROWS_PER_TERM = 1000


class TextSimilarityIndex:
    """Searches the topic's inverted index, which all releases share, and one of this release's own metadata."""

    def __init__(self, catalogue: ReleaseCatalogue) -> None:
        self._catalogue = catalogue
        self._topic_index, self._release_index = catalogue.topic.text_index, InvertedIndex()
        self._unindexed_rows = catalogue.release_rows

    def update_index(self, max_item_count: int) -> bool:
        """Add up to `max_item_count` items to each index. Return True once both are current."""
        catalogue = self._catalogue
        if not catalogue.topic.update_text_index(max_item_count):
            return False
        rows, self._unindexed_rows = np.split(self._unindexed_rows, [max_item_count])
        if len(catalogue.drop_replaced_rows(rows)) < len(rows):
            # At startup the release loads before the topic is read, so the topic may replace most of the rest too.
            rows, self._unindexed_rows = map(catalogue.drop_replaced_rows, (rows, self._unindexed_rows))
        for row in rows.tolist():
            self._release_index.update_row(row, extract_terms(catalogue.get_row_metadata(row)))
        return not len(self._unindexed_rows)

    def find_similar_rows(self, row: int, candidate_mask: Mask, count: int) -> Ints:
        """Return up to `count` rows that share the most and the rarest terms with `row`.

        A row that scores under half as much as the best is left out.
        """
        catalogue = self._catalogue
        frequencies = {term: self._count_rows(term) for term in sorted(extract_terms(catalogue.get_row_metadata(row)))}
        terms = sorted((term for term in frequencies if frequencies[term] > 1), key=frequencies.__getitem__)[:MAX_TERMS]
        postings = list(map(self._sample_rows, terms))
        rows = np.concatenate([np.zeros(0, np.int64), *postings])
        item_count = len(catalogue.topic.listed_rows) + len(catalogue.release_rows)
        term_weights = [log(1 + item_count / frequencies[term]) ** 2 for term in terms]
        weights = np.repeat(term_weights, list(map(len, postings)) or 0)
        candidates, inverse = np.unique(rows[candidate_mask[rows]], return_inverse=True)
        scores = np.bincount(inverse, weights[candidate_mask[rows]])
        best = (-scores).argsort(kind="stable")[:count]
        return candidates[best[scores[best] >= scores.max(initial=0) / 2]]

    def _count_rows(self, term: str) -> int:
        return len(self._topic_index.get_rows(term)) + len(self._release_index.get_rows(term))

    def _sample_rows(self, term: str) -> Ints:
        # The topic may have replaced an item since its release metadata was indexed.
        rows = self._catalogue.drop_replaced_rows(np.array(self._release_index.get_rows(term)[:MAX_ROWS_PER_TERM]))
        return np.concatenate([rows, self._topic_index.get_rows(term)[:MAX_ROWS_PER_TERM]])[:MAX_ROWS_PER_TERM]
