"""The strings that trackers and exporters write in place of a missing id. Every reader treats them as absent.

Each set lists every letter case, so that a check is one hash lookup: `value in PLACEHOLDER_IDS`.
"""

from itertools import product
from uuid import NIL


def _expand_letter_cases(*words: str) -> frozenset[str]:
    return frozenset(
        "".join(letters) for word in words for letters in product(*({char.lower(), char.upper()} for char in word))
    )


# `NA`, `NAN`, `none` and `unknown` can be product codes or slugs, so only the spellings that serializers write count.
PLACEHOLDER_ITEM_IDS = _expand_letter_cases(
    "", "null", "undefined", "(not set)", "(none)", "(null)", "<null>", "<nil>", "#n/a", str(NIL), NIL.hex
) | {"None", "NaN", "nan", "<NA>", r"\N", "[object Object]"}

# For user, session and event ids, where a shared value merges unrelated visitors or events. `0` is a valid id.
PLACEHOLDER_IDS = PLACEHOLDER_ITEM_IDS | _expand_letter_cases(
    "none", "nan", "nil", "na", "n/a", "not set", "false", "-", " "
)

# What applications record as the user of a visitor who is not logged in.
PLACEHOLDER_USER_IDS = PLACEHOLDER_IDS | _expand_letter_cases("anonymous", "guest", "unknown")

_PLACEHOLDERS_BY_FIELD = {
    "item_id": PLACEHOLDER_ITEM_IDS,
    "user_id": PLACEHOLDER_USER_IDS,
    **dict.fromkeys(["session_id", "event_id", "recommendation_id", "order_id"], PLACEHOLDER_IDS),
}


def get_placeholders(field_name: str) -> frozenset[str]:
    """Return the placeholders of the event field `field_name`. A field that is not an id has none."""
    return _PLACEHOLDERS_BY_FIELD.get(field_name, frozenset())


def normalize_id(value: str | int | None) -> str | None:
    """Return a user, session or event id as a string, or None if it is absent or a placeholder."""
    return None if value is None or value in PLACEHOLDER_IDS else str(value)


def normalize_item_id(value: str | int | None) -> str | None:
    """Return an item id as a string, or None if it is absent or a placeholder."""
    return None if value is None or value in PLACEHOLDER_ITEM_IDS else str(value)
