"""Parses the timestamp formats of event files to epoch seconds. A time with no zone is UTC."""

import time
from collections.abc import Callable, Iterable
from functools import cached_property

import polars as pl

from nextpick.records.events import MAX_EPOCH_SECONDS

SECONDS_PER_DAY = 86_400
MAX_FUTURE_YEARS = 5
# The regex replacement that puts the groups of _NUMERIC_DATE in year-month-day order.
DATE_ORDERS = {"day-first": "$3-$2-$1$4", "month-first": "$3-$1-$2$4", "year-first": "$1-$2-$3$4"}

_INVALID_REASON = (
    "Expected epoch time or a date such as 2027-01-02T10:00:00Z. Where day, month and year could be confused, put the "
    "year first, or set --time-format to day-first, month-first, year-first or a pattern such as '%d.%m.%Y %H:%M'"
)
_IMPLAUSIBLE_REASON = (
    "It would be in the year {}, and most of the column is in the future. Set --time-format to a pattern such as "
    "'%d%m%Y%H%M', or to epoch or year-first to accept it"
)
_SERIAL_DAY_OF_EPOCH = 25_569  # A spreadsheet counts days from 1899-12-30.
_MIN_SERIAL_DAY = 32_874  # 1990-01-01
_ISO_DATE = r"^\d{4}-\d\d-\d\d(?:$|[ Tt]\d\d:)"
_NUMERIC_DATE = r"^(\d\d?)[/.-](\d\d?)[/.-](\d{4}|\d\d)($|[ ,t])"
_COMPACT_DATE = r"^((?:19|20)\d\d)(0[1-9]|1[0-2])([0-3]\d)"
_COMPACT_HOUR = _COMPACT_DATE + r"([01]\d|2[0-3])$"
_COMPACT_TIME = r"([01]\d|2[0-3])([0-5]\d)"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_COMPACT_REWRITES = (
    (_COMPACT_DATE + r"(?:\.0)?$", "$1-$2-$3"),
    (_COMPACT_DATE + r"[ Tt_-]?" + _COMPACT_TIME + r"(?:\.0)?($|[ Zz+-])", "$1-$2-$3 $4:$5$6"),
    (_COMPACT_DATE + _COMPACT_TIME + r"([0-5]\d)(\d{3})$", "$1-$2-$3 $4:$5:$6.$7"),
    (_COMPACT_DATE + r"[ Tt_-]?" + _COMPACT_TIME + r"([0-5]\d)($|[ .Zz+-])", "$1-$2-$3 $4:$5:$6$7"),
    (_COMPACT_DATE + r"[ Tt](\d\d?:)", "$1-$2-$3 $4"),
)
# These apply in order to lower-case text, and give one of _DATE_FORMATS followed by one of _TIME_FORMATS.
_TEXT_REWRITES = (
    (r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? | \([a-z ]+\)$|\[[a-z_/]+\]$", ""),
    (r"(\d)(?:st|nd|rd|th)\b(?: of)?", "$1"),
    (r"(?:utc|gmt)([+-]\d)", "$1"),
    (rf"^{_MONTH} (\d\d?) (\d\d?:.*) (\d{{4}})$", "$4-$1-$2 $3"),
    (rf"^{_MONTH}[ /-](\d\d?),?[ /-](\d{{4}})", "$3-$1-$2"),
    (rf"^(\d\d?)\.?[ /-]?{_MONTH},?[ /-]?(\d{{4}}|\d\d)\b", "$3-$2-$1"),
    (rf"^(\d{{4}})[ /-]{_MONTH}[ /-](\d\d?)", "$1-$2-$3"),
    (r"^(\d{4})[/.](\d\d?)[/.](\d\d?)", "$1-$2-$3"),
    (r"^([7-9]\d-)", "19$1"),
    (r"^(\d\d-)", "20$1"),
    (r"^(\d{4}-\w+-\d\d?)(?:,? at |, |:| - )", "$1 "),
    (r" (\d\d?)\.(\d\d)\.(\d\d)", " $1:$2:$3"),
    (r"(:\d\d),(\d)", "$1.$2"),
    (r"(\d) ?([ap])\.?m\.?", "$1 ${2}m"),
    (r" (\d\d?) ([ap]m)", " $1:00 $2"),
)
_DATE_FORMATS = "%Y-%m-%d", "%Y-%b-%d"
_CLOCK_FORMATS = "%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f %p", "%I:%M %p"
_TIME_FORMATS = *(clock + zone for clock in _CLOCK_FORMATS for zone in ("", "%#z", " %#z")), ""


class TimestampParser:
    """Parses one column, chunk by chunk. Where a value has several readings, the whole column decides among them.

    `iter_column` yields the chunks again, and is called only for such values. `time_format` overrides the decision: it
    is one of DATE_ORDERS, `epoch`, `spreadsheet` or a strftime pattern.
    """

    def __init__(self, iter_column: Callable[[], Iterable[pl.Series]], time_format: str = "") -> None:
        self._iter_column = iter_column
        self._time_format = time_format
        self._max_plausible_time = time.time() + MAX_FUTURE_YEARS * 365 * SECONDS_PER_DAY
        self._max_serial_day = self._max_plausible_time / SECONDS_PER_DAY + _SERIAL_DAY_OF_EPOCH

    def parse_timestamps(self, texts: pl.Series) -> pl.Series:
        """Return `texts` as epoch seconds, with null for each invalid, ambiguous or implausible value."""
        seconds = self._parse_texts(texts)
        is_implausible = seconds > self._max_plausible_time
        if not self._time_format and is_implausible.any() and self._is_column_in_future:
            return seconds.set(is_implausible.fill_null(False), None)
        return seconds

    def describe_errors(self, texts: pl.Series) -> pl.Series:
        """Return the reason that `parse_timestamps` gave null for each of `texts`, with the flag that resolves it."""
        year = pl.from_epoch(pl.lit(self._parse_texts(texts)).cast(pl.Int64)).dt.year()
        reason = pl.format(_IMPLAUSIBLE_REASON, year).fill_null(_INVALID_REASON)
        return pl.select(pl.format("cannot read timestamp '{}'. {}", pl.lit(texts).str.head(60), reason)).to_series()

    def _parse_texts(self, texts: pl.Series) -> pl.Series:
        if "%" in self._time_format:
            seconds = _parse_datetimes(texts, self._time_format)
        else:
            texts = texts if self._time_format == "epoch" else self._expand_compact_dates(texts)
            seconds = self._convert_numbers(_parse_numbers(texts))
            if seconds.null_count() > texts.null_count():
                seconds = self._parse_dates(texts, seconds)
        return seconds.set(~seconds.is_between(0, MAX_EPOCH_SECONDS, closed="left").fill_null(False), None)

    def _expand_compact_dates(self, texts: pl.Series) -> pl.Series:
        """Rewrite dates such as 20261103091500, which would otherwise be read as epoch time."""
        may_be_compact = texts.str.starts_with("20") | texts.str.starts_with("19")
        if not texts.filter(may_be_compact).str.contains(_COMPACT_DATE).any():
            return texts
        if texts.str.contains(_COMPACT_HOUR).all() and self._has_compact_hours:
            return texts.str.replace(_COMPACT_HOUR, "$1-$2-$3 $4:00")
        return _apply_rewrites(texts, _COMPACT_REWRITES)

    def _convert_numbers(self, numbers: pl.Series) -> pl.Series:
        is_serial_day = numbers.is_between(_MIN_SERIAL_DAY, self._max_serial_day)
        may_be_serial = self._time_format != "epoch" and is_serial_day.any()
        if self._time_format == "spreadsheet" or (may_be_serial and self._has_serial_days):
            return ((numbers - _SERIAL_DAY_OF_EPOCH) * SECONDS_PER_DAY).round(3)
        for _ in range(3 if (numbers >= MAX_EPOCH_SECONDS).any() else 0):
            numbers = numbers.zip_with(numbers < MAX_EPOCH_SECONDS, numbers / 1000)
        return numbers

    def _parse_dates(self, texts: pl.Series, seconds: pl.Series) -> pl.Series:
        """Fill the nulls of `seconds` from the dates in `texts`."""
        # The commonest form is parsed first, because each regex below costs as much as parsing.
        if texts.head(1).str.contains(r"^\d{4}-.{5}T.*Z$").any():
            seconds = seconds.fill_null(_parse_datetimes(texts, "%Y-%m-%dT%H:%M:%S%.fZ"))
            if seconds.null_count() == texts.null_count():
                return seconds
        texts = texts.str.replace(r"(?i) ?(z|utc|gmt)$", "").str.replace(r"(\d)[Tt](\d)", "$1 $2")
        if texts.str.contains(_ISO_DATE).all():
            seconds = _fill_from_formats(texts, seconds, _DATE_FORMATS[:1])
        if seconds.null_count() > texts.null_count():
            texts = texts.str.to_lowercase().str.replace_all(r"\s+", " ")
            if texts.str.contains(_NUMERIC_DATE).any():
                texts = texts.str.replace(_NUMERIC_DATE, DATE_ORDERS.get(self._date_order, "ambiguous"))
            seconds = _fill_from_formats(_apply_rewrites(texts, _TEXT_REWRITES), seconds, _DATE_FORMATS)
        return seconds

    def _compute_fraction(self, predicate: Callable[[pl.Series], pl.Series]) -> float:
        """Return the fraction of the column's non-null values that satisfy `predicate`."""
        counts = [(predicate(texts).sum(), texts.count()) for texts in self._iter_column()]
        return sum(int(match_count) for match_count, _ in counts) / max(sum(count for _, count in counts), 1)

    @cached_property
    def _is_column_in_future(self) -> bool:
        # A few such rows come from devices with a wrong clock. A majority means that the format is misread.
        return self._compute_fraction(lambda texts: self._parse_texts(texts) > self._max_plausible_time) > 0.5

    @cached_property
    def _has_serial_days(self) -> bool:
        bounds = _MIN_SERIAL_DAY, self._max_serial_day
        return self._compute_fraction(lambda texts: _parse_numbers(texts).is_between(*bounds)) > 0.5

    @cached_property
    def _has_compact_hours(self) -> bool:
        return self._compute_fraction(lambda texts: texts.str.contains(_COMPACT_HOUR)) == 1

    @cached_property
    def _date_order(self) -> str:
        """The key of DATE_ORDERS for dates such as 01/02/2027, or an empty string if the column is ambiguous."""
        if self._time_format in DATE_ORDERS:
            return self._time_format
        dates = pl.concat(
            texts.str.to_lowercase().str.extract(f"({_NUMERIC_DATE})").drop_nulls().unique()
            for texts in self._iter_column()
        )
        first, second, last = (dates.str.extract(_NUMERIC_DATE, group).cast(pl.Int16) for group in (1, 2, 3))
        if (second > 12).any() and not (first > 12).any():
            return "month-first"
        # 26/11/03 can also start with the year, unless its first field varies more than its last, as days do.
        could_start_with_year = (last <= 31).all() and first.n_unique() <= last.n_unique()
        if dates.str.contains(".", literal=True).any():
            return "" if could_start_with_year and last.n_unique() > 1 else "day-first"
        return "day-first" if (first > 12).any() and not could_start_with_year else ""


def _parse_numbers(texts: pl.Series) -> pl.Series:
    numbers = texts.cast(pl.Float64, strict=False)
    if numbers.null_count() > texts.null_count() and texts.str.contains(",", literal=True).any():
        return texts.str.replace(r"^(\d{5,}),(\d+)$", "$1.$2").cast(pl.Float64, strict=False)
    return numbers


def _parse_datetimes(texts: pl.Series, datetime_format: str) -> pl.Series:
    return texts.str.to_datetime(datetime_format, time_unit="us", strict=False).dt.epoch("us") / 1e6


def _fill_from_formats(texts: pl.Series, seconds: pl.Series, date_formats: Iterable[str]) -> pl.Series:
    for datetime_format in (f"{date} {clock}".rstrip() for date in date_formats for clock in _TIME_FORMATS):
        if seconds.null_count() == texts.null_count():
            break
        seconds = seconds.fill_null(_parse_datetimes(texts, datetime_format))
    return seconds


def _apply_rewrites(texts: pl.Series, rewrites: Iterable[tuple[str, str]]) -> pl.Series:
    for pattern, replacement in rewrites:
        texts = texts.str.replace_all(pattern, replacement)
    return texts
