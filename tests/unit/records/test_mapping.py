"""A mapping gives the same events from a topic's records as from a file of those records."""

import json
import tomllib
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextpick.config.settings import Settings, load_settings
from nextpick.data.event_files import EventFile
from nextpick.records.codecs import make_event_decoder
from nextpick.records.events import BadEvent, to_wire_fields
from nextpick.records.mapping import EventMapping
from nextpick.streams.kafka.sending import iter_event_records
from tests.support.event_records import assert_rejected_or_storable

EXAMPLE_DIRECTORY = Path(__file__).parents[3] / "docs" / "mappings"
TIMESTAMP = 1798884000


def load_example_mapping(name):
    return load_settings(tomllib.loads((EXAMPLE_DIRECTORY / f"{name}.toml").read_text())).mapping


def decode_from_topic(mapping, records):
    decode = make_event_decoder(Settings(mapping=mapping))
    return [to_wire_fields(event) for record in records for event in decode(json.dumps(record).encode(), -1)]


@pytest.fixture(params=["topic", "file"])
def map_records(request, tmp_path):
    def read_from_file(mapping, records):
        (tmp_path / "log").write_text("\n".join(map(json.dumps, records)))
        return list(iter_event_records(EventFile(tmp_path / "log", settings_mapping=mapping).read_events()))

    return decode_from_topic if request.param == "topic" else read_from_file


def build_track_record(event, message_index, **properties):
    return {
        "type": "track",
        "event": event,
        "anonymousId": "a1",
        "userId": None,
        "messageId": f"m{message_index}",
        "timestamp": "2027-01-02T10:00:00.000Z",
        "context": {"ip": "192.0.2.1", "locale": "de-DE", "device": {"type": "ios"}, "page": {"path": "/"}},
        "properties": properties,
    }


SEGMENT_RECORDS = [
    {"type": "identify", "anonymousId": "a1", "userId": "u7", "traits": {"plan": "gold"}},
    build_track_record("Product List Viewed", 1, products=[{"product_id": "p8"}, {"product_id": "p9"}]),
    build_track_record("Product Viewed", 2, product_id="007", price=18.99),
    build_track_record("Order Completed", 3, order_id="o", products=[{"product_id": "007"}, {"product_id": 8}])
    | {"userId": "u7"},
]


def test_segment_example(map_records):
    common_fields = {"session_id": "a1", "timestamp": TIMESTAMP, "context": {"device": "ios", "locale": "de-DE"}}
    order_fields = common_fields | {"event_type": "purchase", "user_id": "u7", "order_id": "o"}
    assert map_records(load_example_mapping("segment"), SEGMENT_RECORDS) == [
        common_fields | {"item_id": "007", "event_type": "view", "event_id": "m2"},
        order_fields | {"item_id": "007", "event_id": "m3"},
        order_fields | {"item_id": "8", "event_id": "m3#1"},
    ]


def build_ga4_record(name, *items):
    return {
        "event_date": "20270102",
        "event_timestamp": f"{TIMESTAMP}000000",
        "event_name": name,
        "event_params": [
            {"key": "ga_session_id", "value": {"int_value": "1798883999"}},
            {"key": "medium", "value": {"string_value": "email"}},
        ],
        "user_pseudo_id": "1234567890.1798880000",
        "user_id": "u7",
        "device": {"category": "mobile", "operating_system": "Android"},
        "items": [{"item_id": item, "item_name": "Tee", "price": 10.01} for item in items],
    }


GA4_RECORDS = [
    build_ga4_record("page_view"),
    build_ga4_record("add_to_cart", "SKU_1"),
    build_ga4_record("purchase", "SKU_1", "SKU_2"),
]
GA4_EVENTS = [
    {
        "item_id": item,
        "event_type": event_type,
        "timestamp": TIMESTAMP,
        "context": {"device": "mobile", "medium": "email"},
    }
    | {"session_id": "1234567890.1798880000", "user_id": "u7"}
    | ({"value": 10.01} if event_type == "purchase" else {})
    for item, event_type in [("SKU_1", "cart"), ("SKU_1", "purchase"), ("SKU_2", "purchase")]
]


def test_ga4_example(map_records):
    assert map_records(load_example_mapping("ga4"), GA4_RECORDS) == GA4_EVENTS


def test_ga4_item_not_set_does_not_discard_other_items(map_records):
    events = map_records(load_example_mapping("ga4"), [build_ga4_record("purchase", "(not set)", "SKU_2")])
    assert [event["item_id"] for event in events] == ["SKU_2"]


def test_ga4_row_without_consent_is_skipped(map_records):
    anonymous_record = build_ga4_record("view_item", "SKU_9") | {"user_pseudo_id": None, "user_id": None}
    assert map_records(load_example_mapping("ga4"), [anonymous_record, *GA4_RECORDS]) == GA4_EVENTS


def test_skipped_event_is_reported_as_ignored():
    ignored_types = []
    decode = make_event_decoder(Settings(mapping=load_example_mapping("ga4")), ignored_types.append)
    decode(json.dumps(build_ga4_record("view_item", "(not set)")).encode(), -1)
    assert ignored_types == ["view_item without ids"]


def test_ga4_batch_index_orders_events_with_equal_timestamps(map_records):
    records = [build_ga4_record("view_item", f"SKU_{index}") | {"batch_event_index": index} for index in (2, 0, 1)]
    events = sorted(map_records(load_example_mapping("ga4"), records), key=lambda event: event["timestamp"])
    assert [event["item_id"] for event in events] == ["SKU_0", "SKU_1", "SKU_2"]


def test_unset_dimension_is_not_context(map_records):
    record = build_ga4_record("view_item", "SKU_1") | {"device": {"category": "(not set)"}}
    assert map_records(load_example_mapping("ga4"), [record])[0]["context"] == {"medium": "email"}


def test_placeholder_falls_back_to_next_alternative(map_records):
    mapping = EventMapping({"item_id": "lines[].sku | lines[].ean", "user_id": "customer | login"})
    record = {"customer": "undefined", "login": "u", "lines": [{"sku": "NULL", "ean": "1"}, {"sku": "NA", "ean": "2"}]}
    assert [(e["user_id"], e["item_id"]) for e in map_records(mapping, [record])] == [("u", "1"), ("u", "NA")]


def test_joined_paths(map_records):
    mapping = EventMapping({"item_id": "lines[].sku", "timestamp": "date + lines[].time"})
    record = {"user_id": "u", "date": "2027-01-02", "lines": [{"sku": 1, "time": "10:00:00"}, {"sku": 2}]}
    assert [event.get("timestamp") for event in map_records(mapping, [record])] == [TIMESTAMP, None]


def build_snowplow_record(action, *item_ids):
    return {
        "event_id": "e1",
        "event_name": "snowplow_ecommerce_action",
        "domain_userid": "d1",
        "derived_tstamp": "2027-01-02T10:00:00.000Z",
        "unstruct_event_com_snowplowanalytics_snowplow_ecommerce_snowplow_ecommerce_action_1": {"type": action},
        "contexts_com_snowplowanalytics_snowplow_ecommerce_product_1": [{"id": item_id} for item_id in item_ids],
    }


def test_snowplow_example(map_records):
    classic_fields = {"domain_userid": "d1", "collector_tstamp": "2027-01-02 10:00:00.000"}
    records = [
        classic_fields | {"event_name": "page_view"},
        build_snowplow_record("list_view", "p8", "p9"),
        build_snowplow_record("product_view", "p1"),
        build_snowplow_record("transaction", "p1", "p2"),
        classic_fields | {"event_name": "transaction"},
        classic_fields | {"event_name": "transaction_item", "ti_sku": "p3"},
    ]
    events = map_records(load_example_mapping("snowplow"), records)
    assert [(event["item_id"], event["event_type"], event["session_id"], event["timestamp"]) for event in events] == [
        ("p1", "view", "d1", TIMESTAMP),
        *((item_id, "purchase", "d1", TIMESTAMP) for item_id in ("p1", "p2", "p3")),
    ]


def test_nested_paths_in_parquet_and_csv_json_cells(tmp_path):
    pl.DataFrame(GA4_RECORDS).write_parquet(tmp_path / "parquet")
    cells = [{name: v if isinstance(v, str) else json.dumps(v) for name, v in row.items()} for row in GA4_RECORDS]
    pl.DataFrame(cells).write_csv(tmp_path / "csv")
    for name in "parquet", "csv":
        assert (
            list(
                iter_event_records(
                    EventFile(tmp_path / name, settings_mapping=load_example_mapping("ga4")).read_events()
                )
            )
            == GA4_EVENTS
        )


@pytest.mark.parametrize(("name", "records"), [("segment", SEGMENT_RECORDS), ("ga4", GA4_RECORDS)])
def test_native_records_are_unchanged_by_mapping(map_records, name, records):
    native_records = decode_from_topic(load_example_mapping(name), records)
    assert map_records(load_example_mapping(name), native_records) == native_records


@pytest.mark.parametrize("list_suffix", ["", "[]"])
def test_list_elements_inherit_outer_fields(map_records, list_suffix):
    fields = {"session_id": "visit", "item_id": "aid", "timestamp": "ts", "event_type": "type", "event_id": "id"}
    fields = {name: path if path == "visit" else f"events{list_suffix}.{path}" for name, path in fields.items()}
    elements = [{"aid": 1, "ts": TIMESTAMP, "type": 1, "id": "x"}, {"type": "scroll"}, {"aid": 2, "id": "y"}]
    assert map_records(EventMapping(fields, {"1": "cart"}, ["scroll"]), [{"visit": 0, "events": elements}]) == [
        {"session_id": "0", "item_id": "1", "event_type": "cart", "timestamp": TIMESTAMP, "event_id": "x"},
        {"session_id": "0", "item_id": "2", "event_type": "view", "event_id": "y"},
    ]


def test_nested_lists_indices_and_dotted_keys(map_records):
    mapping = EventMapping({"item_id": "orders[].skus[]", "user_id": "user.id", "session_id": "visits[1]"})
    record = {"user.id": "u", "visits": ["old", "new"], "event_id": "e", "orders": [{"skus": [1, 2]}, {"skus": [3]}]}
    assert [(e["item_id"], e["event_id"], e["user_id"], e["session_id"]) for e in map_records(mapping, [record])] == [
        ("1", "e", "u", "new"),
        ("2", "e#0.1", "u", "new"),
        ("3", "e#1.0", "u", "new"),
    ]


def test_map_flag_overrides_settings_mapping_in_flat_file(tmp_path):
    (tmp_path / "log").write_text("visit,sku,ean,action\ns,1,01,look\ns,,,scroll\ns,2,02,buy\n")
    fields = {"session_id": "visit", "item_id": "sku", "event_type": "action", "user_id": "customer"}
    file = EventFile(
        tmp_path / "log", {"item_id": "ean"}, settings_mapping=EventMapping(fields, {"look": "view"}, ["scroll"])
    )
    assert file.read_events()["item_id", "event_type"].rows() == [("01", "view"), ("02", "buy")]


@pytest.mark.parametrize(
    ("record", "expected_reason"),
    [
        (build_track_record("Product Viewed", 1), "item_id"),
        (build_track_record("Order Completed", 1, products=[]), "item_id"),
        (build_track_record("Order Completed", 1, products=[{"product_id": 1}, {"sku": 2}]), "item_id"),
        (
            build_track_record("Order Completed", 1, products=[{"product_id": 1}] * 1001),
            "1001 items; the limit is 1000",
        ),
        (build_track_record(["Product Viewed"], 1, product_id=1), "event_type"),
    ],
)
def test_invalid_record_of_mapped_type_is_rejected(record, expected_reason):
    with pytest.raises(BadEvent, match=expected_reason):
        decode_from_topic(load_example_mapping("segment"), [record])


keys = st.sampled_from("ab")
trees = st.recursive(
    st.none() | st.integers(0, 2) | keys,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner),
    max_leaves=5,
)
paths = st.lists(st.sampled_from([".a", ".b", "[]", "[1]", "[a=b]", "|b", "["]), max_size=3).map("".join)
sources = st.dictionaries(st.sampled_from(["item_id", "event_id", "event_type", "context", "context.x"]), paths)


@given(sources, trees, trees)
def test_arbitrary_paths_and_records_are_rejected_or_storable(fields, a, b):
    decode = make_event_decoder(Settings(mapping=EventMapping({name: f"a{path}" for name, path in fields.items()})))
    assert_rejected_or_storable(decode, json.dumps({"a": a, "b": b, "user_id": 1, "item_id": 1}).encode())


def select_order_fields(events):
    return [tuple(map(event.get, ["event_type", "order_id", "quantity", "value"])) for event in events]


def test_segment_line_value_is_price_times_quantity(map_records):
    products = [{"product_id": "a", "price": 19, "quantity": 2}, {"product_id": "b", "price": "3.5"}]
    records = [
        build_track_record("Order Completed", 1, order_id=50, value=99, products=products),
        build_track_record("Order Refunded", 2, order_id=50, products=products[1:]),
    ]
    assert select_order_fields(map_records(load_example_mapping("segment"), records)) == [
        ("purchase", "50", 2, 38),
        ("purchase", "50", None, 3.5),
        ("refund", "50", None, 3.5),
    ]


def test_ga4_line_has_item_revenue_and_recommendation_id(map_records):
    record = build_ga4_record("purchase") | {
        "ecommerce": {"transaction_id": "T1"},
        "event_params": [{"key": "recommendation_id", "value": {"string_value": "r1"}}],
        "items": [{"item_id": "a", "price": 10, "quantity": 3, "item_revenue": 27}],
    }
    events = map_records(load_example_mapping("ga4"), [record])
    assert (select_order_fields(events), events[0]["recommendation_id"]) == ([("purchase", "T1", 3, 27)], "r1")


def test_snowplow_transaction_item_has_order_fields(map_records):
    record = {"event": "transaction_item", "domain_userid": "d", "ti_sku": "a", "ti_orderid": "T1"}
    events = map_records(load_example_mapping("snowplow"), [record | {"ti_price": "2.5", "ti_quantity": 4}])
    assert select_order_fields(events) == [("purchase", "T1", 4, 10)]


def test_order_total_is_divided_among_its_lines(map_records):
    record = {"user_id": "u", "order_id": "o", "value": 90, "lines": [{"sku": sku} for sku in "abc"]}
    events = map_records(EventMapping({"item_id": "lines[].sku"}), [record])
    assert [event["value"] for event in events] == [30, 30, 30]


def test_empty_source_leaves_value_unread(map_records):
    record = {"user_id": "u", "item_id": "a", "event_type": "purchase", "quantity": 2, "value": "red"}
    assert select_order_fields(map_records(EventMapping({"value": ""}), [record])) == [("purchase", None, 2, None)]
