"""The business rules of a feed or a request. They are validated when parsed, and never evaluated as code."""

from collections.abc import Iterator
from typing import Annotated, Any, cast

import msgspec
from msgspec import Meta

from nextpick.config.durations import Duration

MAX_RULES = 32  # of each rule type
MAX_VALUES = 1000
ANY_OF = "any_of"  # the key of a filter whose value is a list of alternative filters
MAX_ANY_OF_DEPTH = 3
MAX_CONDITIONS = 64  # of one filter, with those of its alternatives
MAX_SAME_ATTRIBUTES = 4

Value = str | bool | int | float  # A float cannot hold a 19-digit id.
Values = Annotated[tuple[Value, ...], Meta(max_length=MAX_VALUES)]


class Bounds(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`min`, `max` and `max_age` are inclusive, and an item without the attribute fails them."""

    min: float | None = None
    max: float | None = None
    excluded_values: Values | Value = msgspec.field(default=(), name="not")
    max_age: Annotated[str, Meta(max_length=32)] | int | float | None = None  # a `Duration`, of a date attribute

    def __post_init__(self) -> None:
        if self.min is None and self.max is None and self.max_age is None and self.excluded_values == ():
            raise ValueError("Expected at least one of min, max, max_age and not")
        if self.max_age is not None:
            Duration.parse(self.max_age)
        if self.min is not None and self.max is not None and not self.min <= self.max:
            raise ValueError("Expected min to be less than or equal to max")


# An item matches if every named attribute has the value, has any of the values, or is within the bounds. The value of
# ANY_OF is a list of `Where`. msgspec has no recursive aliases, so `_convert_alternatives` validates those.
_ValuesOrFilters = Annotated[tuple[Value | dict[str, Any], ...], Meta(max_length=MAX_VALUES)]
Where = Annotated[dict[str, Bounds | _ValuesOrFilters | Value], Meta(max_length=MAX_RULES)]


class Boost(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A matching item's rank is divided by `by`, so that the rule does not depend on the scale of a model's scores."""

    where: Where
    by: Annotated[float, Meta(ge=0.1, le=10)]

    def __post_init__(self) -> None:
        _convert_alternatives(self.where)


class Rules(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    where: Where = {}
    exclude_bought: bool = False
    at_most: Annotated[dict[str, Annotated[int, Meta(ge=1)]], Meta(max_length=MAX_RULES)] = {}
    boosts: Annotated[tuple[Boost, ...], Meta(max_length=MAX_RULES)] = ()
    pins: Annotated[tuple[str | int, ...], Meta(max_length=MAX_RULES)] = ()
    # The attributes in which an item must share a value with the item in view.
    same_as_current: Annotated[tuple[str, ...], Meta(max_length=MAX_SAME_ATTRIBUTES)] = ()

    def __post_init__(self) -> None:
        _convert_alternatives(self.where)

    def list_conditions(self) -> list[tuple[str, Any]]:
        """Return the attribute name and the condition of each entry of `where` and of the boosts' filters."""
        filters = self.where, *(boost.where for boost in self.boosts)
        return [condition for where in filters for condition in _iter_conditions(where)]

    def collect_attribute_names(self) -> set[str]:
        return {*self.at_most, *self.same_as_current, *(name for name, _ in self.list_conditions())}


def get_alternatives(where: Where) -> tuple[Where, ...]:
    """Return the filters under ANY_OF in the validated `where`."""
    return cast(tuple[Where, ...], where.get(ANY_OF, ()))


def _iter_conditions(where: Where) -> Iterator[tuple[str, Any]]:
    yield from ((name, condition) for name, condition in where.items() if name != ANY_OF)
    for alternative in get_alternatives(where):
        yield from _iter_conditions(alternative)


def _convert_alternatives(where: Where, path: str = "where", depth: int = 0) -> int:
    """Validate the filters under ANY_OF and convert them to `Where`, in place. Return the number of conditions."""
    for name, condition in where.items():
        if name != ANY_OF and isinstance(condition, tuple) and any(isinstance(value, dict) for value in condition):
            raise ValueError(f"Expected only values in {path}.{name[:50]}; a list of filters belongs under {ANY_OF}")
    if ANY_OF not in where:
        return len(where)
    filters, path = where[ANY_OF], f"{path}.{ANY_OF}"
    if not isinstance(filters, tuple) or not filters or not all(isinstance(each, dict) and each for each in filters):
        raise ValueError(f"Expected {path} to be a list of one or more filters, each with at least one condition")
    if depth == MAX_ANY_OF_DEPTH:
        raise ValueError(f"Expected {ANY_OF} to be nested at most {MAX_ANY_OF_DEPTH} levels deep")
    alternatives, condition_count = [], len(where) - 1
    for index, fields in enumerate(filters):
        try:
            alternatives.append(msgspec.convert(fields, Where))
        except msgspec.ValidationError as error:
            raise ValueError(f"{path}[{index}] is invalid: {error}") from None
        condition_count += _convert_alternatives(alternatives[-1], f"{path}[{index}]", depth + 1)
        if condition_count > MAX_CONDITIONS:
            raise ValueError(f"Expected at most {MAX_CONDITIONS} conditions in a filter, with those under {ANY_OF}")
    where[ANY_OF] = tuple(alternatives)
    return condition_count
