import numpy as np
import pytest

from nextpick.models.common.item_features import build_content_features, count_words


def test_words_come_from_title_and_text_only():
    items = [{}, {"title": "Oak", "text": "the oak table", "categories": ["wood"]}, {"text": "oak", "tags": ["wood"]}]
    assert count_words(items).toarray().tolist() == [[0, 0], [0, 2], [0, 1]]


def test_vector_of_another_dimension_is_ignored():
    features = build_content_features([{}, {"vector": [1.0, 0.0]}, {"vector": [1.0, 2.0, 3.0]}, {"vector": [0.0, 1.0]}])
    assert np.linalg.norm(features.toarray(), axis=1) == pytest.approx([0, 1, 0, 1])
