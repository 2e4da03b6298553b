import pytest

from nextpick.errors import NextpickError


def read_order_fields(file):
    return file.read_events().select("order_id", "quantity", "value").rows()


@pytest.mark.parametrize(
    "header", ["order_id,quantity,value", "Transaction ID,Qty,Revenue", "InvoiceNo,Quantity,LineTotal"]
)
def test_usual_column_names_are_read(make_event_file, header):
    file = make_event_file(f"user_id,item_id,{header}\nu,a,007,2,5.5\nu,a,C8,-1,-2.75\nu,b,,,\n")
    assert read_order_fields(file) == [("007", 2, 5.5), ("C8", -1, -2.75), (None, None, None)]


@pytest.mark.parametrize(
    ("cell", "expected"), [("12,50", 12.5), ("1.234,50 €", 1234.5), ("$1,299", 1299), ("-$3.10", -3.1), ("(4.00)", -4)]
)
def test_formatted_value_is_read(make_event_file, cell, expected):
    assert read_order_fields(make_event_file(f"user_id;item_id;order_id;value\nu;a;o;{cell}\n")) == [
        ("o", None, expected)
    ]


@pytest.mark.parametrize(
    "content",
    [
        "user_id,item_id,event_type,qty,price\nu,a,view,,4\nu,a,buy,3,4\n",
        """{"user_id": "u", "item_id": "a", "price": 4}
        {"user_id": "u", "item_id": "a", "event_type": "buy", "qty": 3, "price": 4}""",
    ],
    ids=["csv", "json"],
)
def test_unit_price_gives_value_of_order_lines_only(make_event_file, content):
    assert read_order_fields(make_event_file(content)) == [(None, None, None), (None, 3, 12)]


def test_unreadable_value_of_order_line_names_its_line(make_event_file):
    file = make_event_file("user_id,item_id,event_type,value\nu,a,view,red\nu,a,purchase,free\n")
    with pytest.raises(NextpickError, match="line 3: cannot read value 'free'"):
        file.read_events()


def test_column_mapped_to_rating_is_not_revenue(make_event_file):
    events = make_event_file("user_id,item_id,value\nu,a,4\n", {"rating": "value"}).read_events()
    assert events.select("rating", "value").rows() == [(4, None)]


def test_value_of_item_list_is_divided_among_items(make_event_file):
    file = make_event_file('user_id,item_id,order_id,value\nu,"[1, 2]",o,10\nu,3,p,7\n')
    assert read_order_fields(file) == [("o", None, 5), ("o", None, 5), ("p", None, 7)]


def test_placeholder_amount_is_null(make_event_file):
    file = make_event_file("user_id,item_id,order_id,quantity,price\nu,a,o,-,n/a\n")
    assert read_order_fields(file) == [("o", None, None)]
