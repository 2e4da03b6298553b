from unittest.mock import create_autospec, patch

import pytest

from nextpick.config.rules import Boost, Rules
from nextpick.config.settings import Settings
from nextpick.serving.catalogue.topic_catalogue import Catalogue
from nextpick.serving.feed_router import FeedRouter
from nextpick.serving.online.counts import OnlineCounts
from nextpick.serving.request_handling import SessionSnapshot
from nextpick.serving.requests import RecommendationRequest
from nextpick.sessions.session import Interaction
from nextpick.streams.http.recommendations import RecommendationHandler
from nextpick.streams.http.responses import ApiError
from nextpick.streams.http.session_lookup import SessionLookup
from nextpick.streams.worker.metrics import WorkerMetrics


async def test_request_with_only_session_id_uses_user_of_session():
    lookup = create_autospec(SessionLookup, instance=True)
    router = FeedRouter("next", Settings(), Catalogue(), OnlineCounts())
    lookup.fetch_snapshot.return_value = SessionSnapshot([Interaction("item-1", "view", 5.0)], 1, "u7")
    handler = RecommendationHandler(Settings(), {"next": router}, lookup, WorkerMetrics())
    pipeline = router.get_pipeline()
    with patch.object(pipeline, "recommend_batch", wraps=pipeline.recommend_batch) as recommend_batch:
        await handler.answer_request(RecommendationRequest(session_id="s"))
    assert [query.user_id for query in recommend_batch.call_args.args[0]] == ["u7"]


async def request_items_with_rules(rules):
    (catalogue := Catalogue()).put_item({"item_id": "a", "brand": "x", "price": 1.0})
    lookup = create_autospec(SessionLookup, instance=True)
    lookup.fetch_snapshot.return_value = SessionSnapshot()
    routers = {"next": FeedRouter("next", Settings(), catalogue, OnlineCounts())}
    handler = RecommendationHandler(Settings(), routers, lookup, WorkerMetrics())
    return (await handler.answer_request(RecommendationRequest(rules=rules))).items


@pytest.mark.parametrize(
    "rules", [Rules(where={"brnad": "x"}), Rules(at_most={"brnad": 1}), Rules(boosts=(Boost({"brnad": "x"}, 2),))]
)
async def test_rule_on_unknown_attribute_is_rejected_with_nearest_name(rules):
    with pytest.raises(ApiError, match=r"'brnad'.*nearest is 'brand'") as error:
        await request_items_with_rules(rules)
    assert error.value.status == 400


async def test_attribute_name_is_known_in_any_letter_case():
    assert await request_items_with_rules(Rules(where={"Brand": "x"})) == ["a"]
