"""A release in memory: its vocabulary, and an encoder and a retriever for each of its components."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from math import nan

import msgspec
import numpy as np

from nextpick.config.event_types import NEGATIVE_EVENT_VALUE
from nextpick.config.feeds import Feed
from nextpick.config.model_specs import may_read_user_metadata
from nextpick.config.settings import Settings
from nextpick.features.rating_range import RatingRange, add_margin, fit_negative_threshold
from nextpick.features.user_history import UserHistory
from nextpick.features.vocabulary import Vocabulary, VocabularyIndex
from nextpick.records.metadata import Metadata
from nextpick.releases import artifacts
from nextpick.releases.artifacts import ArtifactBundle, Release
from nextpick.releases.manifest import DEFAULT_COUNT, ComponentSpec, Manifest
from nextpick.serving.batches import ItemIdTable, RecommendationQuery
from nextpick.serving.encoders.base import ComponentQueries, EncoderInputs
from nextpick.serving.encoders.history import HistoryEncoder
from nextpick.serving.encoders.negative_items import MAX_NEGATIVE_ITEMS
from nextpick.serving.encoders.neighbours import NeighbourEncoder
from nextpick.serving.encoders.sequence import SequenceEncoder
from nextpick.serving.encoders.session import SessionEncoder
from nextpick.serving.encoders.step_runner import StepRunner
from nextpick.serving.encoders.user_histories import SeenItems, UserHistories, UserHistoryTable
from nextpick.serving.ensemble import Component, EncodedQueryBatch, Ensemble, NegativeEmbeddings
from nextpick.serving.online.counts import PopularityRanking
from nextpick.serving.retrieval.base import Retriever
from nextpick.serving.retrieval.embedding_retriever import (
    FLOAT_SEARCH,
    EmbeddingRetriever,
    SearchPlans,
    select_search_plans,
)
from nextpick.serving.retrieval.neighbour_retriever import NeighbourRetriever, NeighbourTable
from nextpick.serving.retrieval.score_retrievers import DenseScoreRetriever, RescoringRetriever
from nextpick.serving.runtime import CPU, Backend
from nextpick.sessions.session import Interaction
from nextpick.storage.erasures import ErasureLog
from nextpick.storage.object_store import CorruptDataError
from nextpick.utils.arrays import Int32s, Ints, unflatten_rows

# These bound the memory of one chunk of queries.
MAX_SESSION_BATCH_SIZE, MAX_HISTORY_BATCH_SIZE = 1024, 256
MAX_HISTORY_ENTRIES = 8192
LARGE_CHUNK_FACTOR = 4  # for neighbour models, whose cost for a chunk exceeds that of its padding
MAX_DENSE_SCORES = 1 << 23  # for a model that scores every item
ASSUMED_RATING_SPAN = 20  # times the median rating, for a release that records nothing else about its ratings


def load_component(
    spec: ComponentSpec,
    files: ArtifactBundle,
    index: VocabularyIndex,
    plans: SearchPlans = FLOAT_SEARCH,
    backend: Backend = CPU,
    current_item_only: bool = False,
    release_id: str = "",
) -> Component:
    """Load the component in `files`. Its files determine its type, so serving needs no model code or model names."""
    item_count = len(index.vocabulary.items) + 1
    if artifacts.SIMILARITIES in files:
        neighbour_retriever = NeighbourRetriever(NeighbourTable.read_files(files, item_count))
        return Component(spec, NeighbourEncoder(neighbour_retriever, spec.positive_from), neighbour_retriever)
    retriever: Retriever = DenseScoreRetriever(item_count)
    if artifacts.ITEM_EMBEDDINGS in files:
        retriever, create_runner = _load_embeddings(files, plans, backend)
        embeddings = files.read_array(artifacts.ITEM_EMBEDDINGS)
        if len(embeddings) != item_count:
            raise CorruptDataError(
                f"{spec.directory}/{artifacts.ITEM_EMBEDDINGS} has {len(embeddings)} rows; expected {item_count}."
            )
        if create_runner:
            encoder = SequenceEncoder(create_runner, index, embeddings, current_item_only, release_id)
            return Component(spec, encoder, retriever)
        if artifacts.SESSION_GRAPH in files:
            session = backend.open_session(files[artifacts.SESSION_GRAPH])
            return Component(spec, SessionEncoder(session, index, embeddings, current_item_only), retriever)
    if artifacts.RESCORE_GRAPH in files:
        retriever = RescoringRetriever(retriever, backend.open_session(files[artifacts.RESCORE_GRAPH]))
    session = backend.open_session(files[artifacts.QUERY_GRAPH])
    default_value = max(1, index.vocabulary.default_rating * index.vocabulary.has_ratings)
    positive_value = spec.rating_range[1] if spec.rating_range else default_value
    return Component(spec, HistoryEncoder(session, spec.positive_from, spec.metadata_inputs, positive_value), retriever)


def _load_embeddings(
    files: ArtifactBundle, plans: SearchPlans, backend: Backend
) -> tuple[Retriever, Callable[[], StepRunner] | None]:
    """Return the retriever for `backend` and, for a recurrent model, a factory of runners that share its table."""
    if not backend.uses_host_memory:
        from nextpick.serving.device.loading import load_on_device  # A worker on a CPU need not import ONNX.

        return load_on_device(files, plans.brute_force.method == "half", backend)
    retriever = EmbeddingRetriever(files, plans, backend)
    if artifacts.STEP_GRAPH not in files:
        return retriever, None
    return retriever, partial(
        StepRunner, backend.open_session(files[artifacts.STEP_GRAPH]), backend, retriever.item_embeddings
    )


class LoadedRelease:
    def __init__(
        self, release: Release, settings: Settings, backend: Backend = CPU, erasures: ErasureLog | None = None
    ) -> None:
        """A user whom `erasures` lists, now or later, counts as unknown."""
        files, manifest = release.files, release.manifest
        self.id, self.manifest, self.backend = manifest.id, manifest, backend
        configured_feed = settings.feeds.get(manifest.feed, Feed(tuple(manifest.models)))
        self.feed = configured_feed.with_defaults(manifest.feed, settings.exclude)
        vocabulary = msgspec.json.decode(files[artifacts.VOCABULARY], type=Vocabulary)
        self.index = VocabularyIndex(vocabulary, release.user_key, partial(_is_erased_since, erasures, manifest))
        self.item_ids = ItemIdTable(vocabulary.items)
        self.popular_items = msgspec.json.decode(files[artifacts.POPULAR_ITEMS], type=PopularityRanking)
        self.recent_observations = files.get(artifacts.RECENT_OBSERVATIONS)  # most workers never decode them
        self.item_metadata = msgspec.json.decode(files[artifacts.ITEM_METADATA], type=list[Metadata])
        self.merged_items = release.read_merged_items()
        self.item_vectors = files.read_array(artifacts.ITEM_VECTORS) if artifacts.ITEM_VECTORS in files else None
        self.session_counts: Ints = files.read_array(artifacts.SESSION_COUNTS)  # by item index
        self.rating_range = _get_rating_range(vocabulary, manifest)
        history_files = files.get_directory(artifacts.USER_HISTORIES)
        self.event_types = settings.create_event_types(_get_negative_threshold(vocabulary, manifest, history_files))
        self.user_histories = UserHistoryTable(
            history_files, self.index, self.item_ids.ids, self.rating_range, self.event_types, self.feed.based_on
        )
        components = [self._load_component(spec, files, settings) for spec in manifest.components]
        self.ensemble = Ensemble(components, manifest.combine, vocabulary.mean_rating)
        # A release with one recurrent component can keep each session's hidden state and advance it event by event.
        encoder, is_incremental = components[0].encoder, len(components) == 1 and self.feed.based_on == "session"
        self.incremental_encoder = encoder if is_incremental and isinstance(encoder, SequenceEncoder) else None
        # So can one with further components, if its chunks keep the events in order.
        has_sequence_encoder = any(isinstance(component.encoder, SequenceEncoder) for component in components)
        self._keeps_order = has_sequence_encoder and self.feed.based_on == "session"
        self._history_chunk_limits = _get_chunk_limits(components, len(self.item_ids))
        self._reads_user_metadata = self.feed.based_on == "user" and any(map(may_read_user_metadata, manifest.models))

    def build_user_history(self, query: RecommendationQuery) -> UserHistory:
        """Return the items of `query` that the feed's models read. Only rating models read its negative items."""
        [(_, histories)] = self.user_histories.iter_histories([query], 1, MAX_HISTORY_ENTRIES)
        return histories[0]

    def split_queries(
        self, queries: Sequence[RecommendationQuery]
    ) -> Iterator[tuple[Sequence[int], Sequence[RecommendationQuery], Sequence[UserHistory]]]:
        """Yield chunks of bounded memory: their indices in `queries`, their queries, and their user histories."""
        if self.incremental_encoder:
            # A session's cached state takes its events in order, and a fetch is already bounded.
            size = len(queries) if queries and queries[0].cache_row else MAX_SESSION_BATCH_SIZE
            for start in range(0, len(queries), size):
                chunk = queries[start : start + size]
                yield range(start, start + len(chunk)), chunk, [{}] * len(chunk)
            return
        for indices, histories in self.user_histories.iter_histories(
            queries, *self._history_chunk_limits, self._keeps_order
        ):
            yield indices, list(map(queries.__getitem__, indices)), histories

    def encode_queries(
        self,
        queries: Sequence[RecommendationQuery],
        histories: Sequence[UserHistory],
        user_metadata: Mapping[str, Metadata],
        excluded_item_ids: Sequence[Collection[str]],
    ) -> EncodedQueryBatch:
        """Encode one chunk from `split_queries`."""
        excluded_items = self.index_item_rows(excluded_item_ids)
        if self.incremental_encoder:
            components = [self.incremental_encoder.encode_queries(EncoderInputs(queries))]
            negatives = self._subtract_negative_items(queries, components)
            return EncodedQueryBatch(
                components, components[0].session_items[:, :2], excluded_items, negatives=negatives
            )
        assert isinstance(histories, UserHistories)
        users = [user_metadata.get(query.user_id or "") for query in queries] if self._reads_user_metadata else None
        inputs = rating_inputs = self.user_histories.build_batch(histories, users)
        if self.index.vocabulary.has_ratings and histories.is_negative.any():
            inputs = self.user_histories.build_batch(histories, users, omit_negative=True)
        components = [
            each.encoder.encode_queries(
                EncoderInputs(queries, rating_inputs if each.spec.rating_range else inputs, self._keeps_order)
            )
            for each in self.ensemble.components
        ]
        negatives = self._subtract_negative_items(queries, components)
        last_items = np.zeros((len(queries), 2), np.int32)
        last_items[:, 0] = inputs.items[:, 0]
        recent_items = next((each.session_items[:, :2] for each in components if each.session_items.size), last_items)
        batch = EncodedQueryBatch(components, recent_items, excluded_items, negatives=negatives)
        if self.manifest.combine == "switching" and len(components) == 2:
            batch.is_switched = np.array(list(map(self._should_switch, queries, histories, strict=True)))
        return batch

    def index_item_rows(self, item_ids: Sequence[Collection[str]]) -> Int32s:
        """Return rows of item ids as a [batch, any] array of indices, padded with 0."""
        if isinstance(item_ids, SeenItems):
            return np.hstack([item_ids.histories.get_item_indices(), self.index_item_rows(item_ids.other_item_ids)])
        indices = self.index.get_item_indices(list(chain.from_iterable(item_ids)))
        return unflatten_rows(indices, np.fromiter(map(len, item_ids), np.int64, len(item_ids)), np.int32)

    def warm_up(self) -> None:
        """Score one query before any user waits for it. Raise `CorruptDataError` if a score is not finite."""
        queries = [RecommendationQuery([Interaction(self.item_ids.ids[self.session_counts.argmax()], "", nan)] * 2)]
        [(_, _, histories)] = self.split_queries(queries)
        batch = self.encode_queries(queries, histories, {}, [()])
        self.ensemble.rank_items(batch, DEFAULT_COUNT)
        if not np.isfinite(self.ensemble.compute_component_scores(batch, np.arange(len(self.item_ids))[None])).all():
            raise CorruptDataError(f"Release {self.id} gives scores that are not finite.")

    def _is_rating(self, value: float) -> bool:
        return self.index.vocabulary.has_ratings and value != NEGATIVE_EVENT_VALUE

    def _subtract_negative_items(
        self, queries: Sequence[RecommendationQuery], encoded: list[ComponentQueries]
    ) -> NegativeEmbeddings | None:
        """Move each component's `encoded` queries away from their negative items, in place."""
        negative_items = {row: query.negative_items for row, query in enumerate(queries) if query.negative_items}
        if not negative_items:
            return None
        rows, all_embeddings = np.array(list(negative_items)), []
        for component, component_queries in zip(self.ensemble.components, encoded, strict=True):
            item_ids: Iterable[Iterable[str]] = negative_items.values()
            if component.spec.rating_range:  # it has read the low ratings already
                item_ids = ((n for n in items if not self._is_rating(items[n])) for items in negative_items.values())
            item_indices = self._index_negative_items([list(each)[-MAX_NEGATIVE_ITEMS:] for each in item_ids])
            encoder, embeddings = component.encoder, component_queries.embeddings
            all_embeddings.append(encoder.encode_negative_items(item_indices))
            embeddings[rows] = encoder.subtract_negative_items(embeddings[rows], all_embeddings[-1], item_indices)
        encoded[:] = [each._replace(device_embeddings=None) for each in encoded]
        return NegativeEmbeddings(rows, all_embeddings)

    def _index_negative_items(self, item_ids: Sequence[Sequence[str]]) -> Ints:
        indices = self.index.get_input_item_indices(list(chain.from_iterable(item_ids)))
        return unflatten_rows(indices, np.fromiter(map(len, item_ids), np.int64), np.int64, min_width=1)

    def _load_component(self, spec: ComponentSpec, files: ArtifactBundle, settings: Settings) -> Component:
        plans = select_search_plans(spec, self.feed.exclude or "none", settings.search == "exact", self.backend)
        current_item_only = self.feed.based_on == "item"
        return load_component(
            spec, files.get_directory(spec.directory), self.index, plans, self.backend, current_item_only, self.id
        )

    def _should_switch(self, query: RecommendationQuery, history: UserHistory) -> bool:
        if self.manifest.switch_on == "session_length":
            return len(query.session) >= self.manifest.switch_at
        if self.manifest.switch_on == "known_user":
            return bool(history.keys() - {interaction.item_id for interaction in query.session})
        current = query.current
        return bool(current and self.session_counts[self.index.get_item_indices([current.item_id])[0]])


def _get_chunk_limits(components: Sequence[Component], item_count: int) -> tuple[int, int]:
    """Return the most queries, and the most history entries, of one chunk."""
    retrievers = [component.retriever for component in components]
    if any(isinstance(retriever, DenseScoreRetriever) for retriever in retrievers):
        return max(1, min(MAX_HISTORY_BATCH_SIZE, MAX_DENSE_SCORES // item_count)), MAX_HISTORY_ENTRIES
    has_neighbours = any(isinstance(retriever, NeighbourRetriever) for retriever in retrievers)
    has_large_graph = any(
        isinstance(each.retriever, RescoringRetriever) or isinstance(each.encoder, SessionEncoder)
        for each in components
    )
    factor = LARGE_CHUNK_FACTOR if has_neighbours and not has_large_graph else 1
    return factor * MAX_HISTORY_BATCH_SIZE, factor * MAX_HISTORY_ENTRIES


def _is_erased_since(erasures: ErasureLog | None, manifest: Manifest, user_id: str) -> bool:
    """Return whether `user_id` was erased after the release's training data was read."""
    return erasures is not None and erasures.get_cutoff(user_id, after=manifest.data.erasure_count) > 0


def _get_negative_threshold(vocabulary: Vocabulary, manifest: Manifest, history_files: ArtifactBundle) -> float | None:
    """Return the rating below which an event is negative. For format 1, it is fitted to what the release stores."""
    if vocabulary.rating_range or not vocabulary.has_ratings:
        return vocabulary.negative_below
    if "values.npy" in history_files:
        return fit_negative_threshold(history_files.read_array("values.npy"))
    limits = [rating for spec in manifest.components for rating in spec.rating_range or ()]
    return fit_negative_threshold([*limits, vocabulary.default_rating, vocabulary.mean_rating])


def _get_rating_range(vocabulary: Vocabulary, manifest: Manifest) -> RatingRange:
    """Return the release's range of plausible ratings. A release trained in format 1 has none, so it is estimated."""
    if vocabulary.rating_range:
        return vocabulary.rating_range
    span = ASSUMED_RATING_SPAN * max(1, abs(vocabulary.default_rating))
    return add_margin(*next((spec.rating_range for spec in manifest.components if spec.rating_range), (-span, span)))
