"""Recommendations for many users at once, as for an email. One shard of users and their events is in memory at once."""

import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import polars as pl

from nextpick.config.settings import Settings
from nextpick.data.recommendation_files import RECOMMENDATION_SCHEMA
from nextpick.errors import NextpickError
from nextpick.recommender import load_live_release, update_catalogue
from nextpick.records.markets import normalize_market
from nextpick.serving.batches import FALLBACK_MODEL, RecommendationQuery
from nextpick.serving.home_page import fill_empty_session
from nextpick.serving.loaded_release import LoadedRelease
from nextpick.serving.paging import Page, compute_pages
from nextpick.serving.pipeline import build_pipeline
from nextpick.serving.runtime import select_backend
from nextpick.sessions.withheld_items import WithheldItems, get_withholding_durations
from nextpick.storage.erasures import ErasureLog
from nextpick.storage.latest_events import LatestEvents
from nextpick.storage.object_store import ObjectStore
from nextpick.storage.user_activity import ActivitySpool, FrameShards, add_withholding_entries
from nextpick.streams.ingest.live_reader import LiveReader
from nextpick.utils.progress import ProgressCallback

SHARD_USER_COUNT = 20_000
QUERY_BATCH_SIZE = 1024


class BatchSummary(NamedTuple):
    user_count: int
    fallback_count: int  # of users who got popular items, because the models know nothing about them
    erased_count: int  # of requested users who were left out
    has_read_kafka: bool


class BatchJob:
    def __init__(self, settings: Settings, feed: str, market: str | None, use_kafka: bool | None) -> None:
        store, self._settings, self._market = ObjectStore(settings.store), settings, normalize_market(market)
        self._erasures = ErasureLog(store)
        self._erasures.refresh()
        release = load_live_release(store, feed)
        self._release = LoadedRelease(release, settings, select_backend(settings.device), self._erasures)
        self._pipeline = build_pipeline(self._release, settings)
        self._reader = LiveReader(store, settings, self._pipeline.catalogue.topic, use_kafka)

    def write_recommendations(
        self, user_ids: pl.Series | None, append_rows: Callable[[pl.DataFrame], None], on_progress: ProgressCallback
    ) -> BatchSummary:
        """Pass a row for each of `user_ids`, in order, to `append_rows`. None selects all users, ordered by id."""
        on_progress("Reading the catalogue", 0)
        update_catalogue(self._pipeline, self._reader)
        on_progress("Reading events", 0)
        with tempfile.TemporaryDirectory() as directory:
            spool = ActivitySpool(Path(directory, "sessions"), self._erasures, self._settings.session_timeout)
            self._reader.read_activity(spool)
            user_ids = self._list_all_users(spool) if user_ids is None else user_ids
            users = user_ids.to_frame("user_id").with_row_index("user_index")
            shards = FrameShards(Path(directory, "users"))
            for rows in spool.iter_frames():
                rows = rows.join(users, "user_id", maintain_order="left")
                shards.add_frame(rows, pl.col("user_index") // SHARD_USER_COUNT)
            user_count = fallback_count = 0
            for number, shard_users in enumerate(users.iter_slices(SHARD_USER_COUNT)):
                queries = self._iter_queries(shard_users["user_id"].to_list(), shards.read_shard(number))
                for batch in batched(queries, QUERY_BATCH_SIZE, strict=False):
                    pages = compute_pages(self._pipeline, batch, self._settings.count, None)
                    append_rows(_build_rows(batch, pages))
                    user_count += len(batch)
                    fallback_count += sum(page.model == FALLBACK_MODEL for page in pages)
                    on_progress("Recommending", user_count / users.height)
        has_read_kafka = self._reader.reads_kafka and not self._reader.kafka_error
        return BatchSummary(user_count, fallback_count, users.height - user_count, has_read_kafka)

    def _list_all_users(self, spool: ActivitySpool) -> pl.Series:
        self._reader.read_user_ids(spool)
        user_ids = pl.Series("user_id", [], pl.String)
        for rows in spool.iter_frames():
            user_ids = user_ids.append(rows["user_id"]).unique()
        if user_ids.is_empty():
            raise NextpickError(
                f"Found no user in the history of {self._settings.store}, and a release stores no user ids. Add the "
                "events with `nextpick import`, read them from Kafka with --brokers, or list the users with --users."
            )
        return user_ids.sort()

    def _iter_queries(self, user_ids: list[str], rows: pl.DataFrame | None) -> Iterator[RecommendationQuery]:
        """Yield the query of each of `user_ids`, except for erased users who have not been active since."""
        release, now = self._release, time.time()
        withheld_items = WithheldItems(get_withholding_durations(self._settings))
        latest_events = LatestEvents(release.event_types, release.feed.based_on)
        if rows is not None:
            select_variants = self._pipeline.groups.select_variants
            add_withholding_entries(
                withheld_items, rows, release.event_types, release.rating_range, select_variants, now
            )
            latest_events.add_frames([rows])
        for user_id, profile in zip(user_ids, latest_events.iter_profiles(user_ids), strict=True):
            if not profile and self._erasures.get_cutoff(user_id) > 0:
                continue
            withheld_ids = withheld_items.find_item_ids(user_id, now)
            query = RecommendationQuery((), user_id, profile, withheld_item_ids=withheld_ids, market=self._market)
            yield fill_empty_session(self._pipeline, query, ("session", "item", "cart"))


def _build_rows(queries: tuple[RecommendationQuery, ...], pages: list[Page]) -> pl.DataFrame:
    """Build the list columns from flat ones, since Polars converts nested Python lists one by one."""
    rows = pl.DataFrame({"user_id": [query.user_id for query in queries], "length": [len(p.items) for p in pages]})
    flat = pl.DataFrame(
        {
            "items": pl.Series([item_id for page in pages for item_id in page.items], dtype=pl.String),
            "scores": pl.Series([score for page in pages for score in page.scores], dtype=pl.Float64),
        }
    )
    flat = flat.with_columns(rows.select(pl.col("user_id").repeat_by("length").explode(empty_as_null=False)))
    lists = rows.join(flat.group_by("user_id").all(), "user_id", "left", maintain_order="left")
    return lists.select("user_id", pl.col("items", "scores").fill_null([])).cast(RECOMMENDATION_SCHEMA)
