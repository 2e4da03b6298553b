"""The items, event types, contexts and users that a release was trained on, and their indices."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import repeat
from typing import NamedTuple

import msgspec
import numpy as np

from nextpick.config.event_types import MAX_CACHED_TYPES, canonicalize_event_type
from nextpick.features.pseudonyms import hash_user_id
from nextpick.features.rating_range import RatingRange
from nextpick.features.user_history import MAX_ATTRIBUTES, MAX_FRIENDS, iter_attribute_pairs
from nextpick.records.events import parse_context
from nextpick.records.metadata import Metadata
from nextpick.utils.arrays import Ints
from nextpick.utils.string_index import StringIndex

# One embedding table serves every context: 0 for none, then 24 hours, 7 weekdays, and `Vocabulary.context`.
FIRST_HOUR_INDEX, FIRST_WEEKDAY_INDEX, FIRST_CONTEXT_VALUE_INDEX = 1, 25, 32
PSEUDONYM_CACHE_SIZE = 1024


class Vocabulary(msgspec.Struct, frozen=True):
    """Each list is indexed from 1; index 0 means unknown or absent. `field(name=...)` is the stored JSON key."""

    items: list[str]
    event_types: list[str]
    context: list[tuple[str, str]]  # (field, value)
    has_timestamps: bool = msgspec.field(name="timed")
    # The remaining fields are filled only for models that read them.
    users: list[int] = []  # pseudonyms; a negative number replaces that of an erased user
    coordinates: list[tuple[float, float] | None] = msgspec.field(default_factory=list, name="places")  # by item
    attributes: list[tuple[str, str]] = []  # of users, as (name, value)
    levels: list[str] = []  # event types, by increasing weight
    has_ratings: bool = msgspec.field(default=False, name="rated")  # or else history values are event weights
    default_rating: float = msgspec.field(default=0, name="usual_rating")  # for an interaction with no rating
    mean_rating: float = 1  # predicted for an unknown item
    rating_range: RatingRange | None = None  # Ratings outside it count as absent. Format 1 does not have it.
    # For every model: an event with a lower rating is negative. If None, only a rating below zero is.
    negative_below: float | None = None
    has_user_inputs: bool = True  # False if `users` only index the stored histories, and no graph reads them

    @property
    def context_index_count(self) -> int:
        return FIRST_CONTEXT_VALUE_INDEX + len(self.context)

    @property
    def context_fields(self) -> list[str]:
        return list(dict.fromkeys(field for field, _ in self.context))


class SiblingIndices(NamedTuple):
    """For each catalogue row, the index of the known sibling that its variant counts as, or 0."""

    rows_by_item_id: Mapping[str, int]
    item_indices: Ints


class VocabularyIndex:
    """Looks up the indices of a vocabulary's entries."""

    def __init__(
        self, vocabulary: Vocabulary, user_key: bytes = b"", is_erased: Callable[[str], bool] = lambda user_id: False
    ) -> None:
        """`user_key` is the key of the pseudonyms, if they have one. A user who `is_erased` counts as unknown."""
        self.vocabulary, self._is_erased = vocabulary, is_erased
        # A batch looks each user up twice, and the cache saves the second hash.
        self.hash_user_id = lru_cache(PSEUDONYM_CACHE_SIZE)(partial(hash_user_id, key=user_key))
        self.proxy_item_indices: dict[str, int] = {}  # for each cold-start item, the known item that it counts as
        self.siblings: SiblingIndices | None = None  # None if there are no groups
        self.context_fields = vocabulary.context_fields
        self._items = StringIndex(vocabulary.items)
        self._event_types = _number_entries(vocabulary.event_types)
        # Reversed, so that the most frequent spelling of a canonical name overwrites the others.
        spellings = reversed(self._event_types.items())
        self._canonical_event_types = {canonicalize_event_type(name): index for name, index in spellings}
        self._get_event_type_index = lru_cache(MAX_CACHED_TYPES)(
            partial(_find_event_type_index, self._event_types, self._canonical_event_types)
        )
        self._users = _number_entries(vocabulary.users)
        self._attributes = _number_entries(vocabulary.attributes)
        self._contexts = _number_entries(vocabulary.context, FIRST_CONTEXT_VALUE_INDEX)

    def get_item_indices(self, item_ids: Sequence[str]) -> Ints:
        return self._items.get_indices(item_ids)

    def get_input_item_indices(self, item_ids: Sequence[str]) -> Ints:
        """Like `get_item_indices`, but a variant may have the index of a sibling, and a new item that of its proxy."""
        return self.convert_to_input_indices(item_ids, self.get_item_indices(item_ids))

    def convert_to_input_indices(self, item_ids: Sequence[str], indices: Ints) -> Ints:
        """Return `get_input_item_indices` for `item_ids`, given their `indices` from `get_item_indices`."""
        if (sibling_indices := self.find_sibling_indices(item_ids)) is not None:
            indices = np.where(sibling_indices > 0, sibling_indices, indices)
        if self.proxy_item_indices:
            indices = indices.copy()
            for position in np.flatnonzero(indices == 0).tolist():
                indices[position] = self.proxy_item_indices.get(item_ids[position], 0)
        return indices

    def find_sibling_indices(self, item_ids: Sequence[str]) -> Ints | None:
        """Return the index of the sibling that each of `item_ids` counts as, or 0. None means there are no groups."""
        if not self.siblings:
            return None
        rows = np.fromiter(map(self.siblings.rows_by_item_id.get, item_ids, repeat(0)), np.int64, len(item_ids))
        return self.siblings.item_indices[rows * (rows < len(self.siblings.item_indices))]

    def get_event_type_indices(self, event_types: Sequence[str]) -> list[int]:
        """An event type that the vocabulary lacks has the index of another spelling of it, if there is one."""
        return list(map(self._get_event_type_index, event_types))

    def get_context_indices(self, context: str | None) -> list[int]:
        """Return one index for each of `context_fields`."""
        indices = [0] * len(self.context_fields)
        for field, value in parse_context(context):
            if index := self._contexts.get((field, value)):
                indices[self.context_fields.index(field)] = index
        return indices

    def get_user_index(self, user_id: str | None) -> int:
        index = self._users.get(self.hash_user_id(user_id), 0) if user_id else 0
        return index if index and user_id and not self._is_erased(user_id) else 0

    def get_user_indices(self, user_ids: Sequence[str | None]) -> Ints:
        return np.fromiter(map(self.get_user_index, user_ids), np.int64, len(user_ids))

    def get_attribute_indices(self, user: Metadata) -> list[int]:
        return [index for pair in iter_attribute_pairs(user) if (index := self._attributes.get(pair))][:MAX_ATTRIBUTES]

    def get_friend_indices(self, user: Metadata) -> Ints:
        friends = self.get_user_indices([friend for friend in user.get("friends", ()) if friend != user["user_id"]])
        return np.unique(friends[friends > 0])[:MAX_FRIENDS]


def _find_event_type_index(indices: dict[str, int], canonical_indices: dict[str, int], event_type: str) -> int:
    return indices.get(event_type) or canonical_indices.get(canonicalize_event_type(event_type), 0)


def _number_entries[Entry](entries: Sequence[Entry], first_index: int = 1) -> dict[Entry, int]:
    return {entry: index for index, entry in enumerate(entries, first_index)}
