"""What the recommendation pipeline takes and returns."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Self

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from nextpick.sessions.session import Interaction
from nextpick.utils.arrays import Int32s, Ints, Mask

FALLBACK_MODEL = "popular"  # the `model` of a list that no model contributed to


class HiddenStateSnapshot(msgspec.Struct, array_like=True, gc=False):
    """A session's cached state, which spares a request from stepping through the session again."""

    release_id: str
    interaction_count: int  # how many of the session's interactions the state reflects
    hidden_state: bytes
    session_items: bytes


class RecommendationQuery(msgspec.Struct, gc=False):
    """Everything that one list of recommendations depends on. Interactions are oldest first."""

    session: Sequence[Interaction]
    user_id: str | None = None
    profile: Sequence[Interaction] = ()  # the user's interactions across sessions and devices
    viewed: Interaction | None = None  # the interaction being answered; by default, the session's last
    # A query from the stream has a row in the hidden state cache. If that row reflects all of `session` except
    # `viewed`, `cached_time` is the timestamp of its last interaction, or NaN if there is none. With no
    # `viewed`, a `cached_time` means that the row reflects all of `session`.
    cache_row: int = 0
    cached_time: float | None = None
    # The result of `select_feedback` on the archives, the profile and the session, oldest first, if already known.
    feedback: tuple[Interaction, ...] | None = None
    archives: Sequence[bytes] = ()  # the `Session.archive` of the profile and of the session
    withheld_item_ids: Collection[str] = ()  # bought or rejected, in any session; `exclude = "none"` ignores them
    market: str | None = None  # the result of `normalize_market`
    snapshot: HiddenStateSnapshot | None = None
    basket: Sequence[str] = ()  # the item ids that came with a request, which are all in view
    omitted_item_id: str | None = None  # left out of the models' inputs, to measure its effect
    # Set by `FeedbackResolver`: each negative item's low rating or NEGATIVE_EVENT_VALUE, oldest first.
    negative_items: dict[str, float] | None = None
    excluded_item_ids: Collection[str] = ()  # a request's `exclude_items`, which apply whatever `exclude` is
    cart: Sequence[str] = ()  # a request's `items` and `item_id`, which a feed based on carts reads

    @property
    def current(self) -> Interaction | None:
        """The interaction being answered."""
        return self.viewed or (self.session[-1] if self.session else None)

    def list_interactions(self) -> list[Interaction]:
        """Return every interaction that the query holds, possibly with repeats."""
        return [*self.profile, *self.session, *([self.viewed] if self.viewed else [])]

    def select_interactions(self, current_item_only: bool) -> Sequence[Interaction]:
        """Return the session as the models read it."""
        interactions = self.session
        if current_item_only:
            # Which items are similar does not depend on how the user rated this one.
            interactions = [replace(current, rating=None)] if (current := self.current) else []
        if self.omitted_item_id:
            return [interaction for interaction in interactions if interaction.item_id != self.omitted_item_id]
        return interactions


class ItemIdTable:
    """Item ids by index. Index 0 is padding."""

    def __init__(self, item_ids: Sequence[str]) -> None:
        self.ids = np.array(["", *item_ids], object)
        # The ids as lines of JSON, and the offset at which each line starts.
        self.json_lines = np.frombuffer(msgspec.json.Encoder().encode_lines(self.ids.tolist()), np.uint8)
        self.json_offsets = np.append(0, np.flatnonzero(self.json_lines == ord("\n")) + 1)

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(slots=True)
class RankedBatch:
    """One list of recommendations for each query, best first."""

    # [batch, count]. A positive index is into `item_ids`, and 0 pads a short list. An item that the release does
    # not know has the index -n, and its id is `extra_item_ids[n - 1]`.
    item_indices: Ints
    scores: NDArray[np.float64]  # [batch, count]
    models: list[str]
    candidate_counts: Ints  # [batch]; how many entries the models supplied, before backfill
    recent_items: Int32s  # [batch, 2]; the indices of the last two known items of each query, newest first
    item_ids: ItemIdTable
    extra_item_ids: list[str]
    # [batch, count]; the lists of the release alone, if the online ranker has changed them. 0 is padding or backfill.
    release_item_indices: Ints | None = None

    def __len__(self) -> int:
        return len(self.item_indices)

    @property
    def is_fallback(self) -> Mask:
        """For each list, whether it is popularity backfill alone."""
        return self.candidate_counts == 0

    @property
    def model_item_indices(self) -> Ints:
        """The lists of the release alone, with 0 for the items that it cannot take credit for."""
        if self.release_item_indices is not None:
            return self.release_item_indices
        return self.item_indices.clip(0) * ~self.is_fallback[:, None]

    @classmethod
    def merge_batches(cls, batches: Sequence[Self], query_indices: Sequence[Sequence[int]]) -> Self:
        """Combine `batches` in the order of their `query_indices`."""
        if len(batches) == 1 and isinstance(query_indices[0], range):
            return batches[0]
        order = np.argsort(np.concatenate(query_indices))
        extra_item_ids: list[str] = []
        item_indices = []
        for batch in batches:
            item_indices.append(batch.item_indices - len(extra_item_ids) * (batch.item_indices < 0))
            extra_item_ids += batch.extra_item_ids
        release_item_indices = None
        if any(batch.release_item_indices is not None for batch in batches):
            release_item_indices = np.concatenate([batch.model_item_indices for batch in batches])[order]
        models = list(chain.from_iterable(batch.models for batch in batches))
        return cls(
            np.concatenate(item_indices)[order],
            np.concatenate([batch.scores for batch in batches])[order],
            [models[row] for row in order.tolist()],
            np.concatenate([batch.candidate_counts for batch in batches])[order],
            np.concatenate([batch.recent_items for batch in batches])[order],
            batches[0].item_ids,
            extra_item_ids,
            release_item_indices,
        )
