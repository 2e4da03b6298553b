"""Scores a shadow release on a sample of sessions, when the worker has idle time. Its lists are never sent."""

from collections import deque
from typing import NamedTuple
from zlib import crc32

from nextpick.experiments.online_metrics import OnlineMetrics
from nextpick.records.markets import read_market
from nextpick.serving.batches import RecommendationQuery
from nextpick.serving.pipeline import RecommendationPipeline
from nextpick.serving.serialization import serialize_lists
from nextpick.sessions.session import FeedState
from nextpick.sessions.sessionizer import SessionUpdate

MAX_PENDING_CASES = 64  # beyond this, the oldest are dropped


class ShadowCase(NamedTuple):
    query: RecommendationQuery
    target_item_id: str


class ShadowScorer:
    """Caches no hidden states, so dropping a case does not affect the others."""

    def __init__(self, pipeline: RecommendationPipeline, percent: int, count: int) -> None:
        self.pipeline, self._percent, self._count = pipeline, percent, count
        self.metrics = OnlineMetrics(pipeline.release_id, "shadow")
        self._pending_cases: deque[ShadowCase] = deque(maxlen=MAX_PENDING_CASES)
        self._sampled_count = 0

    def sample_update(self, update: SessionUpdate) -> None:
        """Queue the update's interaction as the target for the ones before it, if its session is in the sample."""
        is_sampled = crc32(update.event.session_key.encode()) % 100 < self._percent
        if is_sampled and self.pipeline.feedback.is_positive(update.interaction):
            *session, target = update.session
            target_key = target.item_id, target.event_type, target.timestamp
            profile = [each for each in update.profile if (each.item_id, each.event_type, each.timestamp) != target_key]
            query = RecommendationQuery(session, update.user_id if update.is_profile_update else None, profile)
            query.archives, query.market = update.archives, read_market(update.event.context)
            self._pending_cases.append(ShadowCase(query, target.item_id))
            self._sampled_count += 1

    def score_pending_cases(self, is_idle: bool) -> int:
        """Score the pending cases if the worker `is_idle`, and else drop them. Return how many were dropped."""
        cases = list(self._pending_cases) if is_idle else []
        dropped_count, self._sampled_count = self._sampled_count - len(cases), 0
        self._pending_cases.clear()
        if cases:
            lists = serialize_lists(self.pipeline.recommend_batch([case.query for case in cases], self._count))
            for case, item_ids in zip(cases, lists.items, strict=True):
                target_id, *listed_ids = self.pipeline.groups.get_primary_ids([case.target_item_id, *item_ids])
                rank = listed_ids.index(target_id) + 1 if target_id in listed_ids else 0
                self.metrics.record_case(FeedState(), rank)
        return dropped_count
