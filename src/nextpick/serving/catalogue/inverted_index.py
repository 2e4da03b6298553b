"""An inverted index from the terms of item metadata to catalogue rows."""

import re
from array import array
from collections import defaultdict
from collections.abc import Set

from nextpick.records.metadata import Metadata
from nextpick.serving.catalogue.attribute_values import collect_match_keys

LABEL_FIELDS = "categories", "tags", "brand"
TEXT_FIELDS = "title", "text", *LABEL_FIELDS
_WORD = re.compile(r"\w\w+")
_NO_ROWS = array("i")


def extract_terms(item: Metadata) -> set[str]:
    terms = set(_WORD.findall(f"{item.get('title', '')} {item.get('text', '')}".lower()))
    terms.update(
        [f"{name}:{key}" for name in LABEL_FIELDS if name in item for key in collect_match_keys(name, item[name])]
    )
    return terms


class InvertedIndex:
    def __init__(self) -> None:
        self._rows: defaultdict[str, array[int]] = defaultdict(lambda: array("i"))

    def update_row(self, row: int, terms: Set[str], previous_terms: Set[str] = frozenset()) -> None:
        for term in terms - previous_terms:
            self._rows[term].append(row)
        for term in previous_terms - terms:
            self._rows[term].remove(row)

    def get_rows(self, term: str) -> array[int]:
        return self._rows.get(term, _NO_ROWS)
