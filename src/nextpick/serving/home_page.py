"""Personalises a feed based on sessions for a known user whose session is still empty, as on a home page."""

import time
from collections.abc import Collection

from msgspec.structs import replace

from nextpick.features.user_history import RECENT_ITEM_COUNT
from nextpick.records.events import DEFAULT_EVENT_TYPE
from nextpick.serving.batches import RecommendationQuery
from nextpick.serving.pipeline import RecommendationPipeline
from nextpick.sessions.session import Interaction


def fill_empty_session(
    pipeline: RecommendationPipeline, query: RecommendationQuery, feed_inputs: Collection[str] = ("session",)
) -> RecommendationQuery:
    """Return `query` with its user's most recent positive items as its session, if it has none of its own.

    They come from the profile and, for older or imported events, from the release. It applies to a feed whose
    `based_on` is in `feed_inputs`.
    """
    release = pipeline.release
    if query.session or not query.user_id or not release or release.feed.based_on not in feed_inputs:
        return query
    stored_ids = release.user_histories.list_stored_item_ids(query.user_id)
    profile_ids = [each.item_id for each in reversed(query.profile) if pipeline.feedback.is_positive(each)]
    negative_items = pipeline.feedback.resolve_query(query).negative_items or {}
    item_ids = [item_id for item_id in dict.fromkeys(profile_ids + stored_ids) if item_id not in negative_items]
    # They are views at the present time, because the models were not trained on the time gaps between sessions.
    now = time.time()
    session = [Interaction(item_id, DEFAULT_EVENT_TYPE, now) for item_id in reversed(item_ids[:RECENT_ITEM_COUNT])]
    return replace(query, session=session, snapshot=None)
