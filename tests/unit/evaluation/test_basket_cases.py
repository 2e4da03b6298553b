"""The cases and the split of the task `basket`."""

from nextpick.evaluation.basket_cases import MAX_DRAW_COUNT, build_basket_cases
from nextpick.evaluation.splits import split_events
from nextpick.tuning.search import split_for_tuning
from tests.support.synthetic_events import build_event_frame

ORDERS = ["a"], ["b", "c"], ["d", "e", "f", "g", "h", "i"]


def build_events(orders):
    """The orders share a session, and their lines are interleaved."""
    lines = sorted((line, order, item) for order, items in enumerate(orders) for line, item in enumerate(items))
    return build_event_frame(
        {"session_id": "s", "order_id": str(order), "item_id": item, "event_type": "purchase"}
        for _, order, item in lines
    )


def build_cases():
    return build_basket_cases(split_events("basket", build_events([["x"]]), build_events(ORDERS), 1800).test)


def test_each_order_of_several_items_has_equally_many_carts_of_up_to_three():
    assert [len(query.cart) for query in build_cases().queries] == [1] * MAX_DRAW_COUNT + [3] * MAX_DRAW_COUNT


def test_target_is_another_item_of_the_same_order():
    cases = build_cases()
    for query, target, cluster in zip(cases.queries, cases.target_items, cases.cluster_indices, strict=True):
        assert cases.item_table.ids[target] in {*ORDERS[1 + cluster]} - {*query.cart}


def test_split_holds_out_the_newest_orders_whole():
    events = build_events([f"a{order}", f"b{order}"] for order in range(10))
    assert split_events("basket", events, None, 1800).test["item_id"].to_list() == ["a9", "b9"]


def test_tuning_validates_on_the_orders_before_the_test_set():
    events = build_events([f"a{order}", f"b{order}"] for order in range(10))
    assert split_for_tuning("basket", events, 1800).test["item_id"].to_list() == ["a8", "b8"]
