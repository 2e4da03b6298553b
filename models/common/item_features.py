"""Item metadata as sparse matrices with one row for each item. Column 0 is padding, so each has at least one column."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array, hstack
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
from sklearn.preprocessing import normalize

from nextpick.models.requirements import LABEL_FIELDS, TEXT_FIELDS
from nextpick.records.metadata import Metadata

MAX_TERMS = 8000
MIN_DOCUMENT_FREQUENCY = 2  # a term of a single item says nothing about any other item


def tokenize_items(items: Sequence[Metadata]) -> list[list[int]]:
    """Return each item's title and text as indices, from 1, of the most frequent words."""
    tokenize = CountVectorizer(stop_words="english").build_analyzer()
    return _index_terms([tokenize(" ".join(item.get(field, "") for field in TEXT_FIELDS)) for item in items])


def count_words(items: Sequence[Metadata]) -> csr_array:
    return _count_terms(tokenize_items(items))


def compute_tf_idf(counts: csr_array) -> csr_array:
    """Each nonempty row of the result has unit norm."""
    return csr_array(TfidfTransformer(sublinear_tf=True).fit_transform(counts), dtype=np.float32)


def build_content_features(items: Sequence[Metadata]) -> csr_array:
    """Concatenate the words, the labels and the supplied vector, with equal weights, into rows of unit norm."""
    labels = _index_terms([[label for field in LABEL_FIELDS for label in item.get(field, ())] for item in items])
    blocks = compute_tf_idf(count_words(items)), compute_tf_idf(_count_terms(labels)), _stack_vectors(items)
    return csr_array(normalize(hstack(blocks, "csr")), dtype=np.float32)


def _index_terms(documents: list[list[str]]) -> list[list[int]]:
    frequencies = Counter(term for document in documents for term in dict.fromkeys(document))
    terms = (term for term, count in frequencies.most_common(MAX_TERMS) if count >= MIN_DOCUMENT_FREQUENCY)
    indices = {term: index for index, term in enumerate(terms, 1)}
    return [[indices[term] for term in document if term in indices] for document in documents]


def _count_terms(documents: list[list[int]]) -> csr_array:
    terms = np.array([term for document in documents for term in document], np.int32)
    rows = np.arange(len(documents), dtype=np.int32).repeat(list(map(len, documents)))
    return csr_array((np.ones(len(terms), np.float32), (rows, terms)), (len(documents), terms.max(initial=0) + 1))


def _stack_vectors(items: Sequence[Metadata]) -> csr_array:
    """Keep the vectors of the most frequent dimension. Centre them, as one model's often share a dominant direction."""
    dims = Counter(len(item["vector"]) for item in items if item.get("vector"))
    if not dims:
        return csr_array((len(items), 0))
    [(dim, _)] = dims.most_common(1)
    rows = np.flatnonzero([len(item.get("vector", ())) == dim for item in items])
    vectors = normalize(np.array([items[row]["vector"] for row in rows.tolist()]))
    coordinates = rows.repeat(dim), np.tile(np.arange(dim), len(rows))
    return csr_array((normalize(vectors - vectors.mean(0)).ravel(), coordinates), (len(items), dim))
