"""One release serving its part of a feed's stream, with what it caches for each session."""

from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import count
from math import nan
from typing import NamedTuple

import msgspec

from nextpick.experiments.online_metrics import OnlineMetrics
from nextpick.records.events import Recommendation
from nextpick.serving.batches import FALLBACK_MODEL, HiddenStateSnapshot, RankedBatch, RecommendationQuery
from nextpick.serving.impressions import ImpressionCache
from nextpick.serving.pipeline import RecommendationPipeline
from nextpick.serving.popularity_baseline import MAX_CASES_PER_BATCH, PopularityBaseline
from nextpick.serving.serialization import ITEMS_PLACEHOLDER, SCORES_PLACEHOLDER, serialize_records
from nextpick.sessions.session import FeedState, Session
from nextpick.sessions.sessionizer import SessionUpdate

_cache_ids = count(1)


class RoutedUpdate(msgspec.Struct, gc=False):
    """A session update, with the variant that serves it and the metrics that count the result."""

    update: SessionUpdate
    query: RecommendationQuery
    state: FeedState
    variant: ServingVariant
    metrics: OnlineMetrics


class SerializedBatch(NamedTuple):
    values: list[bytes]  # the JSON of a `Recommendation` for each update
    fallback_count: int


class ServingVariant:
    def __init__(self, feed_name: str, pipeline: RecommendationPipeline, count: int) -> None:
        self.pipeline, self._feed_name, self._count = pipeline, feed_name, count
        self.cache_id = next(_cache_ids)
        self.unknown_item_count = 0  # events whose item the release does not know
        self._impressions = ImpressionCache()
        self._baseline = PopularityBaseline(pipeline.trending, pipeline.groups, pipeline.exclude, count)
        self._row_count = 1  # row 0 means that a query has no cached state
        self._free_rows: list[int] = []

    def allocate_row(self) -> int:
        if self._free_rows:
            return self._free_rows.pop()
        self._row_count += 1
        return self._row_count - 1

    def free_row(self, row: int) -> None:
        self._free_rows.append(row)
        if (release := self.pipeline.release) and not release.incremental_encoder:
            release.user_histories.cache.evict_row(row)

    def recommend_batch(self, batch: Sequence[RoutedUpdate]) -> SerializedBatch:
        if not batch:
            return SerializedBatch([], 0)
        ranked = self.pipeline.recommend_batch([routed.query for routed in batch], self._count)
        self._score_events(batch, ranked)
        records, feed_name, release_id, timestamp = [], self._feed_name, self.pipeline.release_id, nan
        for routed, model in zip(batch, ranked.models, strict=True):
            update = routed.update
            event = update.event
            if event.timestamp != timestamp:  # in a busy stream, consecutive events share a millisecond
                event_time = datetime.fromtimestamp(timestamp := event.timestamp, UTC)
            records.append(
                Recommendation(
                    update.response_id,
                    event.session_id,
                    event.user_id,
                    event.event_id,
                    feed_name,
                    update.session_length,
                    ITEMS_PLACEHOLDER,
                    SCORES_PLACEHOLDER,
                    model,
                    release_id,
                    event_time,
                )
            )
        return SerializedBatch(serialize_records(records, ranked), ranked.models.count(FALLBACK_MODEL))

    def take_snapshot(self, state: FeedState, session: Session) -> HiddenStateSnapshot | None:
        """Return the cached state of `session`, if it has one in host memory."""
        release = self.pipeline.release
        if (
            release
            and release.incremental_encoder
            and release.backend.uses_host_memory
            and state.cache_id == self.cache_id
        ):
            hidden_state, session_items = release.incremental_encoder.hidden_states.read_row(state.cache_row)
            return HiddenStateSnapshot(release.id, session.interaction_count, hidden_state, session_items)
        return None

    def _score_events(self, batch: Sequence[RoutedUpdate], ranked: RankedBatch) -> None:
        """Score each positive event against its session's previous lists, and a sample against popularity."""
        if not (release := self.pipeline.release):
            return
        queries, item_ids = [routed.query for routed in batch], [routed.update.event.item_id for routed in batch]
        groups = self.pipeline.groups
        item_ids, ranked = groups.get_primary_ids(item_ids), groups.convert_to_primary_items(ranked)
        item_indices = release.index.get_item_indices(item_ids)
        self.unknown_item_count += int((item_indices == 0).sum())
        ranks = self._impressions.replace_lists([query.cache_row for query in queries], item_ids, item_indices, ranked)
        is_positive, baseline_budget = self.pipeline.feedback.is_positive, MAX_CASES_PER_BATCH
        for routed, release_rank, published_rank in zip(batch, *ranks, strict=True):
            state, metrics, update = routed.state, routed.metrics, routed.update
            if state.metrics is not metrics or update.session_length <= 1:
                state.metrics, state.case_count, state.hit_count = metrics, 0, 0
                continue
            is_case = is_positive(update.interaction) if routed.query.feedback else not update.is_passive
            if is_case and metrics.record_case(state, release_rank, published_rank) and baseline_budget:
                baseline_budget -= 1
                if (is_hit := self._baseline.score_case(routed.query)) is not None:
                    metrics.popularity_case_count += 1
                    metrics.popularity_hit_count += is_hit
        self._baseline.end_batch(queries)
