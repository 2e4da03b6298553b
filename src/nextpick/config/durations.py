"""Durations, as settings, flags and rules write them."""

import re
from typing import ClassVar, Self

_UNIT_SECONDS = {"ms": 0.001, "s": 1, "": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


class Duration(float):
    """A number of seconds, written as 90s, 30m, 1h, 7d, 2w or `forever`."""

    allows_zero: ClassVar[bool] = False

    @classmethod
    def parse(cls, text: object) -> Self:
        if text in ("forever", "inf"):
            return cls("inf")
        match = re.fullmatch(r"(\d+\.?\d*) *([a-z]*)", str(text).strip())
        if not match or match[2] not in _UNIT_SECONDS or not (float(match[1]) or cls.allows_zero):
            raise ValueError(f"Expected a duration such as 90s, 30m, 1h or 7d, got {text!r}")
        return cls(float(match[1]) * _UNIT_SECONDS[match[2]])

    def to_text(self) -> str:
        unit = next((unit for unit in "dhm" if self % _UNIT_SECONDS[unit] == 0), "s")
        return "forever" if self == float("inf") else f"{self / _UNIT_SECONDS[unit]:g}{unit}"


class Cooldown(Duration):
    """A `Duration` that may be 0s, which disables it."""

    allows_zero = True
