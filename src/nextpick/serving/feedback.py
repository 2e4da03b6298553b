"""Applies a visitor's negative events and purchases to a query, before any model or exclusion reads it."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, filterfalse
from math import inf, isnan, nan
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from nextpick.config.event_types import NEGATIVE_EVENT_VALUE
from nextpick.config.feeds import Feed
from nextpick.config.settings import Settings
from nextpick.features.user_history import UserHistory
from nextpick.serving.batches import RecommendationQuery
from nextpick.serving.catalogue.item_groups import ItemGroups
from nextpick.serving.loaded_release import LoadedRelease
from nextpick.sessions.archive import decode_archive, select_feedback
from nextpick.sessions.session import Interaction

_get_timestamp = attrgetter("timestamp")


class LazyInteractions(Sequence[Interaction]):
    """The result of `select(source)`, computed on first use."""

    def __init__(
        self, select: Callable[[Sequence[Interaction]], list[Interaction]], source: Sequence[Interaction]
    ) -> None:
        self._select, self._source = select, source

    @cached_property
    def _interactions(self) -> list[Interaction]:
        return self._select(self._source)

    def __len__(self) -> int:
        return len(self._interactions)

    def __iter__(self) -> Iterator[Interaction]:
        return iter(self._interactions)

    def __getitem__(self, index: Any) -> Any:
        return self._interactions[index]


class FeedbackResolver:
    """An item is negative from its negative event until later feedback is positive. A plain view does not count.

    Feedback on a variant cancels the events on its siblings too.
    """

    def __init__(self, release: LoadedRelease | None, feed: Feed, settings: Settings, groups: ItemGroups) -> None:
        self._groups = groups
        self.event_types = release.event_types if release else settings.create_event_types()
        self._min_rating, self._max_rating = release.rating_range if release else (-inf, inf)
        self._cooldown, self._session_timeout = float(settings.purchase_cooldown), float(settings.session_timeout)
        self._is_based_on_item = feed.based_on == "item"
        histories = release.user_histories if release and feed.based_on == "user" else None
        self._user_histories = histories if histories and histories.has_negative_items else None

    def is_positive(self, interaction: Interaction) -> bool:
        if interaction.rating is None:
            return self.event_types.get_meaning(interaction.event_type).polarity == "positive"
        return self.event_types.classify_event(interaction.event_type, self._get_rating(interaction)) == "positive"

    def resolve_queries(self, queries: Sequence[RecommendationQuery]) -> list[RecommendationQuery]:
        if self._user_histories:
            return list(map(self.resolve_query, queries))
        return [query if query.feedback == () else self.resolve_query(query) for query in queries]

    def resolve_query(self, query: RecommendationQuery) -> RecommendationQuery:
        """Return `query` with only positive interactions in its session, and with its negative and withheld items."""
        if query.negative_items is not None:
            return query
        feedback = self._collect_feedback(query) if query.feedback is None else query.feedback
        negative_items = self._user_histories.get_negative_items(query.user_id) if self._user_histories else {}
        purchases, needs_filtering = self._apply_feedback(feedback, negative_items)
        # A user's feedback is usually withheld already, and an id that is listed twice is looked up twice.
        known_item_ids = set(query.withheld_item_ids) if purchases or negative_items else ()
        purchases = [purchase for purchase in purchases if purchase.item_id not in known_item_ids]
        if not (negative_items or purchases or needs_filtering):
            return query
        rejected_item_ids = filterfalse(known_item_ids.__contains__, negative_items)
        purchased_item_ids = self._list_recent_purchases(query, purchases) if purchases and self._cooldown else ()
        withheld_item_ids = (*query.withheld_item_ids, *rejected_item_ids, *purchased_item_ids)
        resolved = replace(query, negative_items=negative_items, withheld_item_ids=withheld_item_ids)
        if needs_filtering and self._is_based_on_item:
            self._select_item_in_view(resolved)
        elif needs_filtering:
            self._filter_session(resolved, feedback[-1].timestamp)
        return resolved

    def _get_rating(self, interaction: Interaction) -> float | None:
        """Return None for an outlier, which counts as no rating."""
        rating = interaction.rating
        return rating if rating is not None and self._min_rating <= rating <= self._max_rating else None

    def _collect_feedback(self, query: RecommendationQuery) -> list[Interaction]:
        archived = (decode_archive(archive).feedback for archive in query.archives)
        return sorted(
            select_feedback(chain(*archived, query.list_interactions()), self.event_types), key=_get_timestamp
        )

    def _apply_feedback(
        self, feedback: Iterable[Interaction], negative_items: UserHistory
    ) -> tuple[list[Interaction], bool]:
        """Update `negative_items`. Return the purchases in `feedback`, and whether any of it is not positive."""
        purchases, needs_filtering = [], False
        get_meaning, min_positive_rating = self.event_types.get_meaning, self.event_types.min_positive_rating
        for interaction in feedback:
            item_id, meaning = interaction.item_id, get_meaning(interaction.event_type)
            rating = None if interaction.rating is None else self._get_rating(interaction)
            if meaning.polarity == "passive":
                needs_filtering = True
            elif rating is not None and rating < min_positive_rating:
                negative_items[item_id], needs_filtering = rating, True
            elif meaning.polarity == "negative":
                negative_items.setdefault(item_id, NEGATIVE_EVENT_VALUE)
                needs_filtering = True
            elif negative_items and (rating is not None or meaning.is_feedback):
                for negative_id in self._groups.select_variants(item_id, negative_items):
                    # Only another rating replaces a low rating.
                    if rating is not None or negative_items[negative_id] == NEGATIVE_EVENT_VALUE:
                        del negative_items[negative_id]
            if meaning.is_purchase:
                purchases.append(interaction)
        return purchases, needs_filtering

    def _list_recent_purchases(self, query: RecommendationQuery, purchases: Sequence[Interaction]) -> list[str]:
        now = time.time()
        # An event is answered as of its own timestamp. So is a request, if the producer's clock differs from this one.
        if (current := query.current) and (
            query.cache_row or not 0 <= now - current.timestamp <= self._session_timeout
        ):
            now = current.timestamp
        # The negation keeps a purchase in a log with no timestamps, whose age is NaN.
        return [purchase.item_id for purchase in purchases if not now - purchase.timestamp >= self._cooldown]

    def _select_positive(self, interactions: Sequence[Interaction]) -> list[Interaction]:
        """Drop the passive and negative `interactions`, and those that precede a negative one on the same item."""
        selected, rejected_item_ids, get_meaning = [], set(), self.event_types.get_meaning
        interactions = list(interactions)[::-1]
        item_ids = self._groups.get_primary_ids([interaction.item_id for interaction in interactions])
        for interaction, item_id in zip(interactions, item_ids, strict=True):
            polarity = get_meaning(interaction.event_type).polarity
            if polarity == "passive":
                continue
            if polarity == "negative" or (interaction.rating is not None and not self.is_positive(interaction)):
                rejected_item_ids.add(item_id)
            elif item_id not in rejected_item_ids:
                selected.append(interaction)
        return selected[::-1]

    def _filter_session(self, query: RecommendationQuery, last_feedback_time: float) -> None:
        """Filter the session in `query`, and make its references to cached hidden states consistent with that."""
        if query.cached_time is not None and last_feedback_time < query.cached_time:
            # Two plain views in a row advance a cached state as usual, which does not read the session.
            query.session = LazyInteractions(self._select_positive, query.session)
            return
        session = self._select_positive(query.session)
        if (dropped_count := len(query.session) - len(session)) and query.snapshot:
            # What a request appends after a snapshot is always positive.
            count = query.snapshot.interaction_count - dropped_count
            query.snapshot = replace(query.snapshot, interaction_count=count) if count > 0 else None
        if query.viewed and not self.is_positive(query.viewed):
            query.basket = (*query.basket, query.viewed.item_id)
            query.viewed = query.cached_time = None  # the cached state may reflect earlier views of the item
        elif query.viewed and query.cached_time is not None and not isnan(query.cached_time):
            query.cached_time = session[-2].timestamp if len(session) > 1 else nan
        query.session = session

    def _select_item_in_view(self, query: RecommendationQuery) -> None:
        """Set the item whose similar items `query` asks for. They do not depend on how the user rated it."""
        viewed, is_request = query.viewed, not query.cache_row
        if viewed and (is_request or self.event_types.classify_event(viewed.event_type) == "positive"):
            query.viewed = replace(viewed, rating=None)
        else:
            query.session = self._select_positive([replace(each, rating=None) for each in query.session])
            query.viewed = None
        if query.negative_items and (current := query.current):
            query.negative_items.pop(current.item_id, None)
