"""Checks whether a dataset has what a model requires, without importing the model."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nextpick.config.model_specs import Requirement, get_model_spec
from nextpick.data.interactions import Interactions
from nextpick.features.vocabulary import Vocabulary

TEXT_FIELDS, LABEL_FIELDS = ("title", "text"), ("tags", "categories")
CONTENT_FIELDS = *TEXT_FIELDS, *LABEL_FIELDS, "vector"

_CHECKS: dict[Requirement, Callable[[Any], object]] = {
    Requirement.TIME_OR_LOCATION: lambda vocabulary: vocabulary.has_timestamps or vocabulary.coordinates,
    Requirement.RATINGS: lambda data: len(data) and np.ptp(data.values),
    Requirement.ITEM_TEXT: lambda data: _has_item_field(data, TEXT_FIELDS),
    Requirement.ITEM_CONTENT: lambda data: _has_item_field(data, CONTENT_FIELDS),
    Requirement.SIDE_FEATURES: lambda data: _has_item_field(data, CONTENT_FIELDS) or data.attributes.any(),
    Requirement.FRIENDS: lambda data: data.friends.any(),
}


def find_missing_data(model_name: str, data: Interactions | Vocabulary) -> str | None:
    """Return the first unmet requirement of the model, such as "item text". `data` is as for `create_model`."""
    return next((each.value for each in get_model_spec(model_name).required_data if not _CHECKS[each](data)), None)


def _has_item_field(data: Interactions, fields: tuple[str, ...]) -> bool:
    return any(item.get(field) for item in data.item_metadata for field in fields)
