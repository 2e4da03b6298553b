"""Requests that name a placement: their experiment's variant, and their impression."""

from collections.abc import Awaitable, Callable, Coroutine
from datetime import UTC, datetime
from typing import Any, Self

from nextpick.config.settings import SETTINGS_PATH, Settings
from nextpick.errors import NextpickError
from nextpick.experiments.placements import PlacementExperiments
from nextpick.records.impressions import Impression, encode_served_impression
from nextpick.records.markets import normalize_market
from nextpick.serving.request_handling import build_response
from nextpick.serving.requests import RankRequest, RecommendationRequest, RecommendationResponse, normalize_id
from nextpick.streams.kafka.impression_writer import (
    ImpressionTopic,
    ImpressionWriter,
    prune_spool_periodically,
    recover_impressions_periodically,
)
from nextpick.streams.kafka.topics import Topics
from nextpick.streams.worker.metrics import WorkerMetrics
from nextpick.streams.worker.tasks.experiments_watcher import ExperimentsWatcher

EXTERNAL_NAME = "external"  # the `feed` and `model` of an external variant's response

type AnswerRequest = Callable[[RecommendationRequest], Awaitable[RecommendationResponse]]


class PlacementHandler:
    def __init__(self, settings: Settings, topic: ImpressionTopic, metrics: WorkerMetrics) -> None:
        self._settings, self._topic, self._metrics = settings, topic, metrics
        self._experiments, self._writer = PlacementExperiments(settings.experiments), ImpressionWriter(settings, topic)

    @classmethod
    async def create(cls, settings: Settings, metrics: WorkerMetrics) -> Self:
        if (topic := await ImpressionTopic.describe(settings)) is None:
            raise NextpickError(f"{settings.brokers} does not list {Topics.from_settings(settings).impressions}.")
        return cls(settings, topic, metrics)

    def create_coroutines(self) -> list[Coroutine[Any, Any, None]]:
        watcher = ExperimentsWatcher(SETTINGS_PATH, self._experiments, self._settings.get_served_feeds())
        return [
            self._writer.run(),
            recover_impressions_periodically(self._settings, self._topic),
            prune_spool_periodically(self._topic),
            watcher.run(),
        ]

    async def aclose(self) -> None:
        """Send the remaining impressions. Call it after the last response."""
        await self._writer.aclose()

    async def answer_request(
        self, placement: str, request: RecommendationRequest, answer_from_feed: AnswerRequest
    ) -> RecommendationResponse:
        """Answer from the variant's feed, which replaces the request's, and log the impression unless that raises."""
        user_id, session_id = normalize_id(request.user_id), normalize_id(request.session_id)
        if (assignment := self._experiments.assign_variant(placement, user_id, session_id)) is None:
            response = await answer_from_feed(request)
        else:
            request.feed = assignment.feed or EXTERNAL_NAME
            response = await answer_from_feed(request) if assignment.feed else _build_external_response(request)
            response.experiment, response.variant = assignment.experiment, assignment.variant
        impression = Impression(
            response.id,
            placement,
            list(response.items),
            session_id,
            user_id,
            response.feed,
            response.release,
            normalize_market(request.market),
            response.timestamp.timestamp(),
            assignment.exposure if assignment else None,
        )
        self._writer.write_record(encode_served_impression(impression))
        self._metrics.impressions.inc()
        return response


def _build_external_response(request: RecommendationRequest) -> RecommendationResponse:
    """Return no items. A ranking holds every candidate, so it has them in the caller's order instead."""
    items = request.list_candidate_ids() if isinstance(request, RankRequest) else []
    response = build_response(request, 0, items, [0.0] * len(items), EXTERNAL_NAME, None, datetime.now(UTC))
    if request.explain:
        response.titles, response.why = items, [[] for _ in items]
    return response
