"""A release in a notebook or a batch job, with no worker."""

import logging
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from itertools import batched
from math import inf
from os import PathLike
from pathlib import Path
from typing import Any, Concatenate, Self

import polars as pl
from msgspec.structs import replace

from nextpick.config.feeds import DEFAULT_FEED
from nextpick.config.model_specs import may_read_user_metadata
from nextpick.config.settings import Duration, Settings, is_configured, load_settings
from nextpick.errors import NextpickError, UsageError
from nextpick.records.events import BadEvent
from nextpick.records.metadata import validate_items, validate_metadata
from nextpick.releases.artifacts import Release, load_release
from nextpick.releases.rollouts import RolloutLog
from nextpick.serving.catalogue.topic_catalogue import ITEM_BATCH_SIZE
from nextpick.serving.loaded_release import LoadedRelease
from nextpick.serving.paging import PageCache
from nextpick.serving.pipeline import RecommendationPipeline, build_pipeline
from nextpick.serving.request_handling import answer_requests, needs_profile, resolve_request
from nextpick.serving.requests import (
    RankRequest,
    RecommendationRequest,
    RecommendationResponse,
    build_request,
    normalize_id,
)
from nextpick.serving.runtime import select_backend
from nextpick.sessions.withheld_items import WithheldItems, get_withholding_durations
from nextpick.storage.erasures import ErasureLog
from nextpick.storage.latest_events import LatestEvents
from nextpick.storage.object_store import ObjectStore, StoreError
from nextpick.storage.user_activity import ActivitySpool, add_withholding_entries, select_withholding_rows
from nextpick.streams.ingest.live_reader import LiveReader

log = logging.getLogger(__name__)

REFRESH_INTERVAL_SECONDS = 10
RETRY_INTERVAL_SECONDS = 300  # after a failed refresh, which may have waited for a timeout

ItemIds = Sequence[str | int]


def _hold_lock[**P, T](method: Callable[Concatenate[Recommender, P], T]) -> Callable[Concatenate[Recommender, P], T]:
    """Run `method` under the recommender's lock, because all queries of a pipeline share its buffers and caches."""

    @wraps(method)
    def call_method(self: Recommender, /, *args: P.args, **kwargs: P.kwargs) -> T:
        with self._lock:
            return method(self, *args, **kwargs)

    return call_method


class Recommender:
    """Gives the recommendations that a worker would give. Calls from several threads run one at a time."""

    def __init__(self, release: Release, settings: Settings, erasures: ErasureLog | None = None) -> None:
        self._settings, self._feed, self._erasures = settings, release.manifest.feed, erasures or ErasureLog()
        self._loaded = LoadedRelease(release, settings, select_backend(settings.device), erasures)
        self.pipeline, self.release = build_pipeline(self._loaded, settings), release.manifest.id
        self._withheld_items = WithheldItems(get_withholding_durations(settings), self._erasures.get_cutoff)
        self._latest_events = LatestEvents(self._loaded.event_types, self._loaded.feed.based_on)
        self._page_cache = PageCache()
        self._reader: LiveReader | None = None
        self._reads_activity = False  # until a call names a user, since it takes a pass over the recent history
        self._next_refresh_time = inf  # monotonic
        self._lock = threading.RLock()

    @classmethod
    def load(
        cls,
        store: str | PathLike[str],
        feed: str = DEFAULT_FEED,
        release: str | None = None,
        *,
        use_kafka: bool | None = None,
        **settings: Any,
    ) -> Self:
        """Load the feed's live release, or `release`. `settings` override the environment and nextpick.toml.

        The recommender follows the store's history and, with `use_kafka`, the catalogue and the events in Kafka. By
        default it uses Kafka if `brokers` is set, or if the history has been copied from Kafka.
        """
        object_store, all_settings = ObjectStore(str(store)), load_settings(settings)
        if "broker_timeout" not in settings:  # Kafka is optional, so the default is not to wait for it.
            all_settings = replace(all_settings, broker_timeout=Duration(0))
        if use_kafka is None and is_configured("brokers", settings):
            use_kafka = True
        stored = load_release(object_store, feed, release) if release else load_live_release(object_store, feed)
        (erasures := ErasureLog(object_store)).refresh()
        recommender = cls(stored, all_settings, erasures)
        recommender._reader = LiveReader(object_store, all_settings, recommender.pipeline.catalogue.topic, use_kafka)
        recommender.refresh()
        return recommender

    @_hold_lock
    def refresh(self) -> None:
        """Read new catalogue changes, users' events and erasures now, ahead of the periodic refresh."""
        if not self._reader:
            return
        erasure_count, has_failed = self._erasures.count, False
        try:
            self._erasures.refresh()
            if self._erasures.count != erasure_count:
                self._withheld_items.delete_erased_entries()
                self._latest_events.delete_users(lambda each: self._erasures.get_cutoff(each, after=erasure_count) > 0)
                self._page_cache.delete_erased_lists(self._erasures.get_cutoff)
            update_catalogue(self.pipeline, self._reader)
            if self._reads_activity:
                self._read_activity(self._reader)
        except StoreError as error:
            log.warning("Could not read the store, so lists may not reflect recent purchases or erasures. %s", error)
            has_failed = True
        interval = RETRY_INTERVAL_SECONDS if has_failed or self._reader.kafka_error else REFRESH_INTERVAL_SECONDS
        self._next_refresh_time = time.monotonic() + interval

    @_hold_lock
    def describe(self, items: Iterable[Mapping[str, Any]]) -> None:
        """Update the catalogue with `items`, as records of the items topic would."""
        catalogue = self.pipeline.catalogue.topic
        # Each item is copied as it is yielded, since a generator may reuse one dict.
        for batch in batched(map(dict, items), ITEM_BATCH_SIZE, strict=False):
            try:
                catalogue.put_items(validate_items(batch))
            except BadEvent:  # Apply the items before the first invalid one, and raise its error.
                for item in batch:
                    catalogue.put_item(validate_metadata(item, "item"))
        _match_new_items(self.pipeline)

    def recommend(self, items: ItemIds = (), **options: Any) -> RecommendationResponse:
        """Recommend for a session of `items`, oldest first. `options` are the parameters of an HTTP request."""
        return self.recommend_many([items], **options)[0]

    def recommend_many(self, sessions: Iterable[ItemIds], **options: Any) -> list[RecommendationResponse]:
        """Recommend for all `sessions` in one batch, which is much faster than one by one."""
        return self._answer_sessions(sessions, options, RecommendationRequest)

    def rank(self, candidates: ItemIds, items: ItemIds = (), **options: Any) -> RecommendationResponse:
        """Order `candidates` for a session of `items`. Each is returned once, and unknown ids come last."""
        return self._answer_sessions([items], options | {"candidates": candidates}, RankRequest)[0]

    @_hold_lock
    def _answer_sessions(
        self, sessions: Iterable[ItemIds], options: dict[str, Any], request_type: type[RecommendationRequest]
    ) -> list[RecommendationResponse]:
        if options.get("feed", self._feed) != self._feed:
            raise UsageError(f"This recommender has the feed {self._feed}. Load another with `Recommender.load`.")
        request = build_request(options | {"feed": self._feed}, request_type)
        user_id = normalize_id(request.user_id)
        if (user_id and not self._reads_activity) or time.monotonic() >= self._next_refresh_time:
            self._reads_activity |= bool(user_id)
            self.refresh()
        self.pipeline.catalogue.validate_rules(request.rules)
        batch, withheld_item_ids = [], self._withheld_items.find_item_ids(user_id or "", time.time())
        for items in sessions:
            if isinstance(items, str):
                raise UsageError(f"Expected a list of item ids, got the string {items[:50]!r}.")
            resolved = resolve_request(replace(request, items=tuple(items)), self._settings.session_timeout)
            resolved.query.basket = ()  # the items are a session, so only the last is in view
            resolved.query.withheld_item_ids = withheld_item_ids
            if needs_profile(self._loaded.feed.based_on, resolved.query):
                resolved.query.profile = self._latest_events.find_profile(user_id or "")
            batch.append(resolved)
        page_cache = self._page_cache if len(batch) == 1 or request.offset is not None else None
        return answer_requests(self.pipeline, batch, request.count or self._settings.count, page_cache) if batch else []

    def _read_activity(self, reader: LiveReader) -> None:
        release, withheld_items, now = self._loaded, self._withheld_items, time.time()
        # The release has each user's earlier events.
        profile_start_time = max(release.manifest.data.end_time or 0, now - self._settings.profile_timeout)
        with tempfile.TemporaryDirectory() as directory:
            spool = ActivitySpool(Path(directory, "sessions"), self._erasures, self._settings.session_timeout)
            reader.read_activity(spool, min(profile_start_time, now - max(withheld_items.durations.values())))
            self._latest_events.add_frames(
                rows.filter(pl.col("time") > profile_start_time) for rows in spool.iter_frames()
            )
            # A cancellation has no effect unless the entry that it cancels is added before it.
            if feedback := [select_withholding_rows(rows, release.event_types) for rows in spool.iter_frames()]:
                rows, select_variants = pl.concat(feedback), self.pipeline.groups.select_variants
                add_withholding_entries(
                    withheld_items, rows, release.event_types, release.rating_range, select_variants, now
                )


def load_live_release(store: ObjectStore, feed: str) -> Release:
    if not (release_id := RolloutLog(store, feed).read_state().live):
        raise NextpickError(f"The store has no live release of the feed {feed}. Create one with `nextpick train`.")
    return load_release(store, feed, release_id)


def update_catalogue(pipeline: RecommendationPipeline, reader: LiveReader) -> None:
    """Apply the changes that `reader` finds in Kafka to the catalogue of `pipeline`, and match its new items."""
    models = pipeline.release.manifest.models if pipeline.release else ()
    reader.read_catalogue(include_users=any(map(may_read_user_metadata, models)))
    _match_new_items(pipeline)


def _match_new_items(pipeline: RecommendationPipeline) -> None:
    while pipeline.cold_start and pipeline.cold_start.match_pending_items():
        pass
