"""Requests with a market, a basket and rules, against a `StreamHarness`."""

import msgspec

from nextpick.records.metadata import validate_metadata
from nextpick.serving.request_handling import answer_requests, resolve_request
from nextpick.serving.requests import RankRequest, RecommendationRequest
from tests.support.serving import parse_item_numbers
from tests.support.synthetic_events import build_item_metadata


def put_items(harness, numbers, get_fields):
    """List each `item-<number>` with its usual metadata and `get_fields(number)`."""
    for number in numbers:
        harness.catalogue.put_item(validate_metadata(build_item_metadata(number, **get_fields(number)), "item"))
    return harness


def request_numbers(harness, viewed=None, count=10, **fields):
    """Return the item numbers that answer a request with `item-<viewed>` in view."""
    fields |= {} if viewed is None else {"item_id": f"item-{viewed}"}
    request = msgspec.convert(fields, RankRequest if "candidates" in fields else RecommendationRequest)
    [response] = answer_requests(harness.router.get_pipeline(), [resolve_request(request, 1800)], count)
    assert response.scores == sorted(response.scores, reverse=True)
    return parse_item_numbers(response.items)
