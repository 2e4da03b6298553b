import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextpick.config.rules import Rules
from nextpick.data.event_files import EventFile
from nextpick.data.metadata_files import read_metadata
from nextpick.serving.catalogue.topic_catalogue import Catalogue

ATTRIBUTE_VALUES = st.none() | st.sampled_from([1, 2.0, "2", "x", True, ["x", 1], [1, 2], "2|3", "x > y", "yes"])


@given(st.lists(st.tuples(st.sampled_from("abcde"), ATTRIBUTE_VALUES, st.booleans()), max_size=25))
def test_incrementally_updated_columns_equal_rebuilt_columns(changes):
    filters = [
        msgspec.convert({"where": {"n": rule}}, Rules).where for rule in (2, ["x", True], {"min": 2}, {"not": 1})
    ]
    updated, rebuilt = Catalogue(), Catalogue()
    for item_id, value, available in changes:
        for catalogue in updated, rebuilt:
            catalogue.put_item({"item_id": item_id, "available": available} | ({} if value is None else {"n": value}))
        updated.attributes.compute_eligible_mask(filters)
    for where in filters:
        expected = rebuilt.attributes.compute_eligible_mask([where])
        assert updated.attributes.compute_eligible_mask([where]).tolist() == expected.tolist()


def is_match(attributes, where):
    (catalogue := Catalogue()).put_item({"item_id": "a"} | attributes)
    rules = msgspec.json.decode(msgspec.json.encode({"where": where}), type=Rules)
    return catalogue.attributes.compute_eligible_mask([rules.where])[1]


@pytest.mark.parametrize(
    ("name", "value", "matching", "other"),
    [
        *(("blocked_in", value, "fr", "it") for value in (["de", "fr"], "de|fr", "de, fr", "de,fr", '["de", "fr"]')),
        ("blocked_in", "de|no", "no", "it"),
        ("brand", "Smith, Jones & Co", "Smith, Jones & Co", "Smith"),
        ("maker", "Smith, Inc.", "Smith, Inc.", "Smith"),
        ("makers", "Smith, Inc., Acme", "Smith, Inc.", "Inc."),
        ("makers", ["Smith, Jones"], "Smith, Jones", "Jones"),
        *(("eco", value, True, False) for value in (True, "TRUE", "yes", "Y", 1, "1")),
        *(("eco", value, False, True) for value in (False, "False", "NO", "0")),
        ("eco", True, "Yes", "no"),
        ("margin", "0.30", 0.3, 3),
        ("margin", 0.3, ".30", "0.31"),
        ("margin", "0.00001", 1e-5, 0),
        ("size", "100.0", 100, 1),
        ("stock", "1,299", "1,299", 299),
        ("postcode", "007", "007", 7),
        ("model", "12E3", "12E3", 12000),
        ("colour", "Red", "Red", "red"),
        ("item_id", "1.10", "1.10", "1.1"),
        ("item_id", "a|b", "a|b", "a"),
        ("item_id", "1234567890123456789", 1234567890123456789, 1234567890123456788),
        ("seller", 1234567890123456789, "1234567890123456789", "1234567890123456788"),
        ("seller", "9999999999999999999", 9999999999999999999, 9999999999999999998),
        ("categories", ["Electronics > Phones > Cases"], "electronics", "electro"),
        ("categories", ["Electronics > Phones > Cases"], "electronics>phones", "phones"),
        ("categories", ["electronics"], "Electronics", "electronics > phones"),
        ("product_type", "Home > Mugs, Gifts > Small", "gifts", "small"),
    ],
)
def test_value_matches_only_equivalent_rule_value(name, value, matching, other):
    conditions = matching, other, {"not": matching}, {"not": other}
    assert [is_match({name: value}, {name: condition}) for condition in conditions] == [True, False, False, True]


@pytest.mark.parametrize(("item_name", "rule_name"), [("Brand", "brand"), ("brand", "BRAND"), ("On Sale", "on_sale")])
def test_attribute_name_matches_in_any_letter_case(item_name, rule_name):
    assert not is_match({item_name: "x"}, {rule_name: {"not": "x"}})


@pytest.mark.parametrize(
    ("value", "expected"), [("39.0", True), ([36, 39], True), ("36|39", True), ([36, 44], False), ("1,39", False)]
)
def test_bounds_match_any_number_of_list(value, expected):
    assert is_match({"Size": value}, {"size": {"min": 38, "max": 40}}) == expected


@pytest.mark.parametrize(
    ("where", "expected"),
    [({"blocked_in": {"not": "de"}}, [False, True]), ({"eco": True}, [True, False]), ({"margin": 0.3}, [True, False])],
)
def test_attributes_from_csv_file_match_rules(tmp_path, where, expected):
    (path := tmp_path / "items.csv").write_text("item_id,blocked_in,eco,margin\na,de|fr,TRUE,0.30\nb,it,FALSE,0.15\n")
    assert [is_match(item, where) for item in read_metadata(EventFile(path), "item")] == expected
