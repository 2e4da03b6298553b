import pickle
import tomllib

import msgspec
import pytest

from nextpick.config.rules import MAX_ANY_OF_DEPTH, MAX_CONDITIONS, Bounds, Rules
from nextpick.config.settings import parse_feeds


def nest_filters(depth):
    return {"any_of": [nest_filters(depth - 1)]} if depth else {"brand": "a"}


def parse_rules(**fields):
    return msgspec.json.decode(msgspec.json.encode(fields), type=Rules)


def test_toml_and_json_give_equal_rules():
    text = """
        [feeds.next.rules]
        where = { any_of = [{ brand = "a" }, { price = { max = 5 } }], published = { max_age = "7d" } }
        same_as_current = ["categories"]
    """
    rules = parse_feeds(text.encode())["next"].rules
    assert rules == parse_rules(**tomllib.loads(text)["feeds"]["next"]["rules"])
    assert rules.where["any_of"] == ({"brand": "a"}, {"price": Bounds(max=5)})


def test_nested_rules_survive_serialization():
    rules = parse_rules(where={"any_of": [nest_filters(MAX_ANY_OF_DEPTH - 1), {"price": {"min": 1}}]})
    assert pickle.loads(pickle.dumps(rules)) == rules == msgspec.json.decode(msgspec.json.encode(rules), type=Rules)


def test_attribute_names_include_those_of_alternatives():
    boost = {"where": {"any_of": [{"eco": True}]}, "by": 2}
    rules = parse_rules(where=nest_filters(2), boosts=[boost], at_most={"size": 1}, same_as_current=["colour"])
    assert rules.collect_attribute_names() == {"brand", "eco", "size", "colour"}


@pytest.mark.parametrize(
    ("where", "message"),
    [
        (nest_filters(MAX_ANY_OF_DEPTH + 1), "nested at most 3 levels"),
        (nest_filters(100), "nested at most 3 levels"),
        ({"any_of": [{"brand": "a"}] * (MAX_CONDITIONS + 1)}, "at most 64 conditions"),
        *(({"any_of": value}, "list of one or more filters") for value in ([], [{}], ["a"], "a", {"min": 1})),
        ({"any_of": [{"brand": "a"}, {"price": {"most": 1}}]}, r"where.any_of\[1\] is invalid: .* unknown field"),
        ({"brand": [{"not": "a"}]}, "only values in where.brand"),
        *(({"published": {"max_age": age}}, "Expected a duration") for age in ("soon", "0s", -1)),
    ],
)
def test_invalid_filter_is_rejected(where, message):
    with pytest.raises(msgspec.ValidationError, match=message):
        parse_rules(where=where)
    with pytest.raises(msgspec.ValidationError, match=message):
        parse_rules(boosts=[{"where": where, "by": 2}])
