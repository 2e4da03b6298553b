import json
from collections import OrderedDict
from types import SimpleNamespace

from nextpick import client
from tests.support.published_schemas import RECOMMENDATION_WITHOUT_ID


def test_deduplication_window_is_bounded(monkeypatch):
    monkeypatch.setattr(client, "DEDUPLICATION_WINDOW_SIZE", 2)
    values = [json.dumps(RECOMMENDATION_WITHOUT_ID | {"id": record_id}) for record_id in "abcba"]
    recommendations = client._decode_new_recommendations([SimpleNamespace(value=v) for v in values], OrderedDict())
    assert [recommendation.id for recommendation in recommendations] == list("abca")
