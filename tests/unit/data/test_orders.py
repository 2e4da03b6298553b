"""Which events form an order."""

import pytest
from polars.testing import assert_frame_equal

from nextpick.config.event_types import EventTypes
from nextpick.data.orders import build_orders
from nextpick.data.sequences import sessionize
from tests.support.synthetic_events import build_event_frame


def make_line(item_id, event_type="purchase", session_id="s", **fields):
    return {"item_id": item_id, "event_type": event_type, "session_id": session_id} | fields


def list_orders(*rows, **event_types):
    orders = build_orders(sessionize(build_event_frame(rows), 1800), EventTypes(**event_types))
    return orders.group_by("session", maintain_order=True).agg("item_id")["item_id"].to_list()


def test_purchases_without_order_id_are_grouped_by_session():
    rows = (
        make_line("a"),
        make_line("x", session_id="t"),
        make_line("v", "view"),
        make_line("c", "cart"),
        make_line("b"),
    )
    assert list_orders(*rows) == [["a", "b"], ["x"]]


def test_order_id_splits_a_session():
    assert list_orders(make_line("a", order_id="1"), make_line("b", order_id="2"), make_line("c")) == [
        ["a"],
        ["b"],
        ["c"],
    ]


def test_order_id_joins_sessions():
    assert list_orders(make_line("a", order_id="1"), make_line("b", session_id="t", order_id="1")) == [["a", "b"]]


def test_repeated_line_counts_once():
    assert list_orders(make_line("a"), make_line("a"), make_line("b")) == [["a", "b"]]


@pytest.mark.parametrize("fields", [{"event_type": "refund"}, {"event_type": "Returned"}, {"quantity": -1}])
def test_refunds_form_no_order(fields):
    assert list_orders(make_line("a", order_id="1", **fields), make_line("b", order_id="1", **fields)) == []


@pytest.mark.parametrize(("quantity", "expected"), [(None, ["b"]), (3, ["b"]), (-3, ["b"]), (1, ["a", "b"])])
def test_only_a_full_refund_removes_a_line(quantity, expected):
    refund = make_line("a", "refund", "later", order_id="1", quantity=quantity)
    assert list_orders(make_line("a", order_id="1", quantity=3), make_line("b", order_id="1"), refund) == [expected]


def test_lines_without_an_event_type_form_an_order():
    assert list_orders(make_line("a", "view", order_id="1"), make_line("b", "view", order_id="1")) == [["a", "b"]]


def test_view_with_the_id_of_a_typed_order_is_no_line():
    assert list_orders(make_line("a", "view", order_id="1"), make_line("b", order_id="1")) == [["b"]]


def test_custom_last_level_is_a_purchase():
    assert list_orders(make_line("a", "paid"), make_line("b", "paid"), levels="view,paid") == [["a", "b"]]


def test_building_orders_is_idempotent():
    rows = [make_line("a", order_id="9", user_id="u"), make_line("b", session_id="t"), make_line("c", order_id="9")]
    orders = build_orders(sessionize(build_event_frame(rows), 1800), EventTypes())
    assert_frame_equal(build_orders(orders, EventTypes()), orders)
