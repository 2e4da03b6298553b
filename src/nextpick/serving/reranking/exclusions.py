"""The items that must not be recommended for a query: the `exclude` setting and the `exclude_bought` rule."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter

from nextpick.config.event_types import EventTypes
from nextpick.config.feeds import Exclude
from nextpick.features.user_history import UserHistory
from nextpick.serving.batches import RecommendationQuery
from nextpick.serving.encoders.user_histories import SeenItems, UserHistories
from nextpick.sessions.archive import decode_archive

_get_requested_exclusions = attrgetter("excluded_item_ids")


@dataclass(frozen=True)
class ExclusionPolicy:
    exclude: Exclude
    event_types: EventTypes
    has_ratings: bool  # or else the values of a user history are event levels

    def find_excluded_items(
        self, queries: Sequence[RecommendationQuery], histories: Sequence[UserHistory], exclude_bought: bool
    ) -> Sequence[Collection[str]]:
        """Return the excluded item ids of each query, which `FeedbackResolver` has resolved."""
        excluded = self._apply_policy(queries, histories, exclude_bought)
        if not any(map(_get_requested_exclusions, queries)):
            return excluded
        return [{*item_ids, *query.excluded_item_ids} for item_ids, query in zip(excluded, queries, strict=True)]

    def _apply_policy(
        self, queries: Sequence[RecommendationQuery], histories: Sequence[UserHistory], exclude_bought: bool
    ) -> Sequence[Collection[str]]:
        if self.exclude == "seen":
            if isinstance(histories, UserHistories) and histories.has_all_seen_items:
                return SeenItems(histories, _list_items_in_view(queries))
            return list(map(self._find_seen_items, queries))
        in_view = _list_items_in_view(queries) if self.exclude == "current" else [()] * len(queries)
        if not exclude_bought:
            return in_view
        bought = map(self._find_bought_items, queries, histories, strict=True)
        return [item_ids.union(current) for item_ids, current in zip(bought, in_view, strict=True)]

    def _find_seen_items(self, query: RecommendationQuery) -> set[str]:
        get_meaning, interactions = self.event_types.get_meaning, query.list_interactions()
        item_ids = {each.item_id for each in interactions if get_meaning(each.event_type).polarity != "passive"}
        archived = (decode_archive(archive).list_item_ids() for archive in query.archives)
        return item_ids.union(query.basket, query.withheld_item_ids, *archived)

    def _find_bought_items(self, query: RecommendationQuery, history: UserHistory) -> set[str]:
        get_meaning, max_level = self.event_types.get_meaning, self.event_types.max_level
        archived = (decode_archive(archive).feedback for archive in query.archives)
        bought = {
            interaction.item_id
            for interaction in chain(query.list_interactions(), *archived)
            if (meaning := get_meaning(interaction.event_type)).is_purchase or meaning.level == max_level
        }
        if not self.has_ratings:
            bought.update(item_id for item_id, level in history.items() if level == max_level)
        return bought


def _list_items_in_view(queries: Sequence[RecommendationQuery]) -> list[tuple[str, ...]]:
    """Return each query's current item, its basket and its withheld items."""
    return [
        (current.item_id, *q.basket, *q.withheld_item_ids)
        if (current := q.current)
        else (*q.basket, *q.withheld_item_ids)
        for q in queries
    ]
