import pytest

from tests.support.event_history import commit_rows
from tests.support.synthetic_events import START_TIME

PURCHASE = {"user_id": "u", "item_id": "i", "event_type": "purchase", "timestamp": START_TIME}
ORDER_LINE = PURCHASE | {"order_id": "o1", "quantity": 1, "value": 5}


@pytest.mark.parametrize("difference", [{"order_id": "o2"}, {"quantity": 2, "value": 10}, {"recommendation_id": "r"}])
def test_simultaneous_order_lines_that_differ_are_not_duplicates(history, difference):
    commit_rows(history, [ORDER_LINE, ORDER_LINE | difference, ORDER_LINE])
    assert history.read_events().height == 2


def test_event_stored_without_order_fields_duplicates_its_complete_copy(history):
    commit_rows(history, [PURCHASE])
    commit_rows(history, [ORDER_LINE])
    assert history.read_events()["order_id"].to_list() == ["o1"]
