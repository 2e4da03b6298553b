import numpy as np
import polars as pl
import pytest

from nextpick.errors import UsageError
from nextpick.serving.request_handling import resolve_request
from nextpick.serving.requests import RankRequest, RecommendationRequest, build_request


@pytest.mark.parametrize("candidates", [range(7, 9), np.array([7, 8]), np.array(["7", "8"]), pl.Series([7, 8])])
def test_any_iterable_of_ids_is_accepted(candidates):
    assert build_request({"candidates": candidates}, RankRequest).list_candidate_ids() == ["7", "8"]


def test_numpy_scalars_are_accepted_as_ids():
    request = build_request({"user_id": np.int64(7), "item_id": np.str_("sku"), "explain": True}, RecommendationRequest)
    assert request == RecommendationRequest(user_id=7, item_id="sku", explain=True)


@pytest.mark.parametrize("candidates", ["78", b"78", {"7": 8}, np.array([7.5]), [True]])
def test_other_values_are_rejected_as_candidates(candidates):
    with pytest.raises(UsageError, match="candidates"):
        build_request({"candidates": candidates}, RankRequest)


@pytest.mark.parametrize(("market", "expected"), [(49, "49"), (0, "0"), (" DE ", "de"), ("", None)])
def test_market_is_read_as_in_an_event(market, expected):
    assert resolve_request(build_request({"market": market}, RecommendationRequest), 1800).query.market == expected
