"""Gives the models of a feed based on carts the visitor's cart, in place of their session."""

from collections.abc import Iterable, Sequence
from math import nan

from msgspec.structs import replace

from nextpick.records.events import DEFAULT_EVENT_TYPE
from nextpick.serving.batches import RecommendationQuery
from nextpick.serving.feedback import FeedbackResolver
from nextpick.sessions.session import Interaction


class CartResolver(FeedbackResolver):
    """The cart is the request's items, or else what the session has added and not removed, or else the item in view."""

    def resolve_queries(self, queries: Sequence[RecommendationQuery]) -> list[RecommendationQuery]:
        return list(map(self.resolve_query, queries))

    def resolve_query(self, query: RecommendationQuery) -> RecommendationQuery:
        """Return `query` with the cart as its session. The cart's items are excluded, whatever `exclude` is."""
        if query.negative_items is not None:
            return query
        if query.feedback is None:
            query = replace(query, feedback=tuple(self._collect_feedback(query)))
        session_cart = self._list_cart_items(query.feedback or ())
        resolved = super().resolve_query(query) if query.feedback else query
        current = resolved.current
        cart = query.cart or session_cart or ([current.item_id] if current else [])
        timestamp = current.timestamp if current else nan
        return replace(
            resolved,
            session=[Interaction(item_id, DEFAULT_EVENT_TYPE, timestamp) for item_id in cart],
            # The models do not read a profile here, but `exclude = "seen"` and `exclude_bought` do.
            profile=[*query.profile, *query.session] if query.profile else query.session,
            viewed=current,
            cache_row=0,
            cached_time=None,
            snapshot=None,
            # They stay withheld. Subtracting a removed phone would also demote the charger of its replacement.
            negative_items={},
            excluded_item_ids={*query.excluded_item_ids, *session_cart, *cart},
        )

    def _list_cart_items(self, feedback: Iterable[Interaction]) -> list[str]:
        item_ids: dict[str, None] = {}
        for interaction in feedback:
            meaning = self.event_types.get_meaning(interaction.event_type)
            if meaning.adds_to_cart:
                item_ids[interaction.item_id] = None
            elif meaning.polarity == "negative":
                item_ids.pop(interaction.item_id, None)
        return list(item_ids)
