"""Item attributes as columns, so that evaluating a rule takes a few array operations."""

import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence, Set
from functools import partial
from itertools import chain
from math import inf, nan
from typing import Any

import numpy as np

from nextpick.config.durations import Duration
from nextpick.config.rules import ANY_OF, Bounds, Where, get_alternatives
from nextpick.records.market_overrides import get_overrides
from nextpick.records.metadata import Metadata, list_column
from nextpick.serving.catalogue.attribute_values import (
    collect_match_keys,
    collect_rule_keys,
    list_numbers,
    list_timestamps,
    normalize_name,
)
from nextpick.utils.arrays import Mask

NumberParser = Callable[[str, Any], list[float]]  # from an attribute's name and an item's value

_STRING_TYPE = frozenset([str])


class _ValueIndex[Key]:
    def __init__(self) -> None:
        self.rows_by_key: defaultdict[Key, set[int]] = defaultdict(set)

    def update_row(self, row: int, keys: Set[Key], previous_keys: Set[Key] = frozenset()) -> None:
        for key in previous_keys:
            self.rows_by_key[key].discard(row)
            if not self.rows_by_key[key]:
                del self.rows_by_key[key]
        for key in keys:
            self.rows_by_key[key].add(row)

    def fill_rows(self, rows: Iterable[int], values: Iterable[Any], collect_keys: Callable[[Any], Set[Key]]) -> None:
        """Index `rows`, which have no keys yet. Each distinct string, or list of strings, is converted once."""
        rows_by_value: defaultdict[str | tuple[str, ...], list[int]] = defaultdict(list)
        for row, value in zip(rows, values, strict=True):
            if type(value) is str:
                rows_by_value[value].append(row)
            elif type(value) is list and _STRING_TYPE.issuperset(map(type, value)):
                rows_by_value[tuple(value)].append(row)
            elif value is not None:
                self.update_row(row, collect_keys(value))
        for value, value_rows in rows_by_value.items():
            for key in collect_keys(value):
                self.rows_by_key[key].update(value_rows)

    def mark_rows(self, keys: Iterable[Key], mask: Mask) -> None:
        """Set `mask` at the rows that have any of `keys`."""
        for key in keys:
            rows = self.rows_by_key.get(key, ())
            mask[np.fromiter(rows, np.int64, len(rows))] = True


class _NumericColumn:
    """One number for each row, or NaN. A row with several numbers is in `_lists` instead."""

    def __init__(self, capacity: int) -> None:
        self._values, self._lists = np.full(capacity, nan), _ValueIndex[float]()

    def grow_capacity(self, capacity: int) -> None:
        self._values = np.pad(self._values, (0, capacity - len(self._values)), constant_values=nan)

    def update_row(self, row: int, numbers: Sequence[float], previous_numbers: Sequence[float] = ()) -> None:
        self._values[row] = numbers[0] if len(numbers) == 1 else nan
        if len(numbers) > 1 or len(previous_numbers) > 1:
            self._lists.update_row(row, set(numbers if len(numbers) > 1 else ()), set(previous_numbers))

    def fill_rows(self, rows: Sequence[int], values: Sequence[Any], parse: Callable[[Any], list[float]]) -> None:
        """Set `rows`, which have no numbers yet."""
        numbers = []
        for row, value in zip(rows, values, strict=True):
            if len(row_numbers := parse(value)) > 1:
                self._lists.update_row(row, set(row_numbers))
            numbers.append(row_numbers[0] if len(row_numbers) == 1 else nan)
        self._values[rows] = numbers

    def match_range(self, lower: float, upper: float) -> Mask:
        """Return, by row, whether any of its numbers is from `lower` to `upper`."""
        mask = (self._values >= lower) & (self._values <= upper)
        self._lists.mark_rows((number for number in self._lists.rows_by_key if lower <= number <= upper), mask)
        return mask


class _ColumnTable:
    """Fields by row. A column or an index is built when a rule first needs it, and kept current from then on."""

    def __init__(self, metadata: list[Metadata]) -> None:
        self.metadata = metadata
        self.spellings: dict[str, list[str]] = {}  # by normalized attribute name: its keys in `metadata`
        self.index_version = 0  # the number of changes to the attribute names and to the value indexes
        self._keys: set[str] = set()
        self._add_keys(set[str]().union(*metadata))
        self._available = np.array(list_column(metadata, "available", True), np.bool_)
        self._numeric_columns: dict[tuple[str, NumberParser], _NumericColumn] = {}
        self._value_indexes: dict[str, _ValueIndex[str]] = {}

    def append_rows(self, count: int) -> None:
        start = len(self.metadata)
        self.metadata += [self.metadata[0]] * count
        if len(self.metadata) > len(self._available):
            self._available.resize(capacity := max(2 * start, len(self.metadata)), refcheck=False)
            for column in self._numeric_columns.values():
                column.grow_capacity(capacity)
        self._available[start : start + count] = True

    def fill_rows(self, rows: Sequence[int], items: Sequence[Metadata]) -> None:
        """Like `update_row`, for distinct `rows` whose metadata is empty."""
        for row, item in zip(rows, items, strict=True):
            self.metadata[row] = item
        self._available[rows] = list_column(items, "available", True)
        if keys := set[str]().union(*items) - self._keys:
            self._add_keys(keys)
        for (name, parse), column in self._numeric_columns.items():
            column.fill_rows(rows, self._list_values(items, name), partial(parse, name))
        for name, index in self._value_indexes.items():
            index.fill_rows(rows, self._list_values(items, name), partial(collect_match_keys, name))
            self.index_version += 1

    def update_row(self, row: int, item: Metadata) -> None:
        previous, self.metadata[row] = self.metadata[row], item
        self._available[row] = item.get("available", True)
        if not self._keys.issuperset(item):
            self._add_keys(item.keys() - self._keys)
        for (name, parse), column in self._numeric_columns.items():
            column.update_row(row, *(parse(name, self.get_value(each, name)) for each in (item, previous)))
        for name, index in self._value_indexes.items():
            keys, previous_keys = (collect_match_keys(name, self.get_value(each, name)) for each in (item, previous))
            if keys != previous_keys:
                index.update_row(row, keys, previous_keys)
                self.index_version += 1

    def get_value(self, item: Metadata, name: str) -> Any:
        """Return the value that `item`, a row of this table, has for the normalized `name`, or None."""
        for key in self.spellings.get(name, ()):
            if key in item:
                return item[key]
        return None

    def get_available_mask(self) -> Mask:
        return self._available[: len(self.metadata)].copy()

    def match_presence(self, name: str) -> Mask:
        return self._match_range(name, _list_presence, -inf, inf)

    def match_condition(self, name: str, condition: Any) -> Mask:
        """Return, by row, whether the attribute with the normalized `name` meets `condition`."""
        if not isinstance(condition, Bounds):
            return self._match_values(name, condition)
        mask = ~self._match_values(name, condition.excluded_values)
        if condition.min is not None or condition.max is not None:
            lower = -inf if condition.min is None else condition.min
            mask &= self._match_range(name, list_numbers, lower, inf if condition.max is None else condition.max)
        if condition.max_age is not None:
            mask &= self._match_range(name, list_timestamps, time.time() - Duration.parse(condition.max_age), inf)
        return mask

    def _list_values(self, items: Sequence[Metadata], name: str) -> list[Any]:
        """Return `get_value` for each of `items`."""
        if len(spellings := self.spellings.get(name, [])) == 1:
            return list_column(items, spellings[0])
        return [self.get_value(item, name) for item in items]

    def _add_keys(self, keys: Set[str]) -> None:
        self._keys |= keys
        self.index_version += 1
        for key in keys:
            spellings = self.spellings.setdefault(normalize_name(key), [])
            spellings.append(key)
            spellings.sort(reverse=True)  # If an item has several spellings, every worker reads the lower-case one.

    def _match_range(self, name: str, parse: NumberParser, lower: float, upper: float) -> Mask:
        if name not in self.spellings:
            return np.zeros(len(self.metadata), np.bool_)
        if (name, parse) not in self._numeric_columns:
            column = self._numeric_columns[name, parse] = _NumericColumn(len(self._available))
            column.fill_rows(range(len(self.metadata)), self._list_values(self.metadata, name), partial(parse, name))
        return self._numeric_columns[name, parse].match_range(lower, upper)[: len(self.metadata)]

    def _match_values(self, name: str, condition: Any) -> Mask:
        mask, keys = np.zeros(len(self.metadata), np.bool_), collect_rule_keys(name, condition)
        if not keys or name not in self.spellings:
            return mask
        if name not in self._value_indexes:
            index = self._value_indexes[name] = _ValueIndex[str]()
            values = self._list_values(self.metadata, name)
            index.fill_rows(range(len(values)), values, partial(collect_match_keys, name))
        self._value_indexes[name].mark_rows(keys, mask)
        return mask


class _MarketOverrides:
    """One market's overrides. `table` has rows only for the items that have any, so a rare market takes no memory."""

    def __init__(self) -> None:
        self.table = _ColumnTable([{}])
        self._item_rows = array("q", [0])  # by row of `table`
        self._table_rows: dict[int, int] = {}

    def put_fields(self, item_row: int, fields: Metadata) -> None:
        if item_row not in self._table_rows:
            self._table_rows[item_row] = len(self._item_rows)
            self._item_rows.append(item_row)
            self.table.append_rows(1)
        self.table.update_row(self._table_rows[item_row], fields)

    def get_value(self, item_row: int, name: str) -> Any:
        return self.table.get_value(self.table.metadata[self._table_rows.get(item_row, 0)], name)

    def override_mask(self, mask: Mask, name: str, table_mask: Mask) -> None:
        """Copy `table_mask` into `mask`, which is by item row, for the items that override the attribute `name`."""
        is_overridden = self.table.match_presence(name)
        mask[np.frombuffer(self._item_rows, np.int64)[is_overridden]] = table_mask[is_overridden]


class AttributeTable:
    """Item metadata by row. A row with empty metadata is available and has no attributes.

    Wherever a `market` is given, an item's overrides for it replace its own fields.
    """

    def __init__(self, metadata: list[Metadata]) -> None:
        self.metadata, self._table = metadata, _ColumnTable(metadata)
        self._markets: defaultdict[str, _MarketOverrides] = defaultdict(_MarketOverrides)
        self._add_overrides(range(len(metadata)), metadata)

    @property
    def markets(self) -> Set[str]:
        """The markets for which any item has had an override."""
        return self._markets.keys()

    def append_rows(self, count: int) -> None:
        self._table.append_rows(count)

    def fill_rows(self, rows: Sequence[int], items: Sequence[Metadata]) -> None:
        """Like `update_row`, for distinct `rows` whose metadata is empty."""
        self._table.fill_rows(rows, items)
        self._add_overrides(rows, items)

    def update_row(self, row: int, item: Metadata) -> None:
        previous = self.metadata[row]
        self._table.update_row(row, item)
        if "markets" in item or "markets" in previous:
            self._update_overrides(row, item, previous)

    def has_attribute(self, name: str) -> bool:
        """Return whether any item has had the normalized attribute `name`, in any market."""
        return any(name in table.spellings for table in self._iter_tables())

    def collect_attribute_names(self) -> set[str]:
        return set().union(*(table.spellings for table in self._iter_tables()))

    def get_index_version(self, market: str | None) -> int:
        """Return a number that increases whenever a repeated condition on values could match other rows."""
        overrides = self._markets.get(market or "")
        return self._table.index_version + (overrides.table.index_version if overrides else 0)

    def get_row_value(self, row: int, name: str, market: str | None = None) -> Any:
        """Return the value at `row` of the normalized attribute `name`, or None."""
        if (overrides := self._markets.get(market or "")) and (value := overrides.get_value(row, name)) is not None:
            return value
        return self._table.get_value(self.metadata[row], name)

    def compute_eligible_mask(self, filters: Sequence[Where], market: str | None = None) -> Mask:
        """Return, by row, whether the item is available and meets every condition of `filters`."""
        mask = self._table.get_available_mask()
        if overrides := self._markets.get(market or ""):
            overrides.override_mask(mask, "available", overrides.table.get_available_mask())
        for where in filter(None, filters):
            mask &= self.match_filter(where, market)
        return mask

    def match_filter(self, where: Where, market: str | None = None) -> Mask:
        """Return, by row, whether the item meets every condition of `where`, available or not."""
        mask, overrides = np.ones(len(self.metadata), np.bool_), self._markets.get(market or "")
        for spelling, condition in where.items():
            if spelling == ANY_OF:
                mask &= np.any([self.match_filter(each, market) for each in get_alternatives(where)], axis=0)
                continue
            matches = self._table.match_condition(name := normalize_name(spelling), condition)
            if overrides and name in overrides.table.spellings:
                overrides.override_mask(matches, name, overrides.table.match_condition(name, condition))
            mask &= matches
        return mask

    def _iter_tables(self) -> Iterable[_ColumnTable]:
        return chain([self._table], (overrides.table for overrides in self._markets.values()))

    def _add_overrides(self, rows: Iterable[int], items: Iterable[Metadata]) -> None:
        if "markets" in self._table.spellings:
            for row, item in zip(rows, items, strict=True):
                if "markets" in item:
                    self._update_overrides(row, item, {})

    def _update_overrides(self, row: int, item: Metadata, previous: Metadata) -> None:
        overrides, previous_overrides = get_overrides(item), get_overrides(previous)
        for market in overrides.keys() | previous_overrides.keys():
            # A release from before markets may store any value here.
            if (fields := overrides.get(market, {})) != previous_overrides.get(market) and isinstance(fields, dict):
                self._markets[market].put_fields(row, fields)


def _list_presence(name: str, value: Any) -> list[float]:
    return [] if value is None else [1.0]
