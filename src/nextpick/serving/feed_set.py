"""All feeds of a worker, and the online counts that they share."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import msgspec

from nextpick.serving.feed_router import FeedRouter, RecommendationBatch
from nextpick.serving.online.counts import OnlineCounts
from nextpick.serving.online.observations import Observation, ObservationSampler
from nextpick.sessions.session import Interaction
from nextpick.sessions.sessionizer import SessionUpdate
from nextpick.utils.arrays import split_into_chunks

MIN_CHUNK_SIZE, MAX_CHUNK_SECONDS = 400, 30
MAX_SEED_AGE_SECONDS = 12 * 3600


class ProcessedBatch(NamedTuple):
    recommendations: list[RecommendationBatch]  # for each of `FeedSet.routers`
    observations: list[Observation]  # which the counts already include


class FeedSet:
    def __init__(self, routers: Iterable[FeedRouter], counts: OnlineCounts) -> None:
        self.routers, self._counts = list(routers), counts
        self._sampler = ObservationSampler(self._is_positive)
        self._has_processed_updates = False

    def process_updates(self, updates: Sequence[SessionUpdate]) -> ProcessedBatch:
        """Count `updates`, and answer them in every feed."""
        if updates and not (self._counts.observation_count or self._has_processed_updates):
            self._seed_counts(updates[0].event.timestamp)
        self._has_processed_updates |= bool(updates)
        chunks = [self._process_chunk(updates[rows]) for rows in self._split_updates(updates)]
        if len(chunks) == 1:
            return chunks[0]
        batches_by_feed = zip(*(chunk.recommendations for chunk in chunks), strict=True)
        recommendations = list(map(RecommendationBatch.concatenate, batches_by_feed))
        return ProcessedBatch(recommendations, list(chain(*(chunk.observations for chunk in chunks))))

    def _seed_counts(self, timestamp: float) -> None:
        """Start empty counts from the end of a release's training data, if the stream continues it at `timestamp`."""
        releases = (pipeline.release for router in self.routers if (pipeline := router.get_pipeline()).ranker)
        if data := next((each.recent_observations for each in releases if each and each.recent_observations), None):
            observations = msgspec.msgpack.decode(data, type=list[Observation])
            if observations and 0 <= timestamp - observations[-1].timestamp < MAX_SEED_AGE_SECONDS:
                self._counts.add_observations(observations, is_trending=False)

    def _process_chunk(self, updates: Sequence[SessionUpdate]) -> ProcessedBatch:
        groups = self.routers[0].get_pipeline().groups
        groups.sync_with_catalogue()
        # A ranker answers before the chunk is counted, or it would train on counts that include the labels.
        batches = {each: each.recommend_batch(updates) for each in self.routers if each.get_pipeline().ranker}
        observations = self._sampler.sample_updates(updates)
        if groups.has_groups:
            # The variants of a product are counted as one item.
            primary_lists = groups.get_primary_lists([observation.item_ids for observation in observations])
            for observation, item_ids in zip(observations, primary_lists, strict=True):
                observation.item_ids = item_ids
        self._counts.add_observations(observations)
        return ProcessedBatch(
            [batches.get(each) or each.recommend_batch(updates) for each in self.routers], observations
        )

    def _split_updates(self, updates: Sequence[SessionUpdate]) -> list[slice]:
        """Split a backlog that spans much event time, so that an active ranker does not answer from stale counts."""
        if len(updates) > MIN_CHUNK_SIZE and any(
            each.ranker_model and each.ranker_model.needs_current_counts for each in self.routers
        ):
            span_seconds = abs(updates[-1].event.timestamp - updates[0].event.timestamp)
            chunk_size = int(len(updates) * MAX_CHUNK_SECONDS / max(span_seconds, MAX_CHUNK_SECONDS))
            return split_into_chunks(len(updates), max(MIN_CHUNK_SIZE, chunk_size))
        return [slice(None)]

    def _is_positive(self, interaction: Interaction) -> bool:
        """Only a release knows which ratings are low, so every feed has a say."""
        return all(router.is_positive(interaction) for router in self.routers)
