"""The `group_id` of an item, which the variants of one product share."""

from collections.abc import Mapping
from typing import Any

import msgspec

from nextpick.records.placeholders import PLACEHOLDER_IDS


class GroupMember(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A variant that training merged with its siblings. The field order is a stored format."""

    group_id: str
    session_count: int  # the training sessions that contain this variant


def get_group_id(item: Mapping[str, Any]) -> str | None:
    """Return the `group_id` of `item` as a string, or None if it is absent, a placeholder or not a scalar id."""
    group_id = item.get("group_id")
    if type(group_id) is float and group_id.is_integer():  # a dataframe's integer column with missing values
        group_id = int(group_id)
    return str(group_id) if type(group_id) in (str, int, float) and group_id not in PLACEHOLDER_IDS else None
