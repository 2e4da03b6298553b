"""The task `stream`: the test events in time order, each scored on its session's previous list before it is counted."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import starmap
from math import inf
from typing import NamedTuple

import msgspec
import numpy as np
import polars as pl

from nextpick.config.feeds import DEFAULT_FEED
from nextpick.config.settings import Settings
from nextpick.evaluation.cases import NextItemCases
from nextpick.evaluation.counting import CountingBaseline
from nextpick.evaluation.predictions import find_target_ranks
from nextpick.evaluation.ranking_metrics import summarize_ranks
from nextpick.evaluation.splits import TIME_ORDER
from nextpick.records.events import Event, Recommendation
from nextpick.records.metadata import SideFeatures
from nextpick.serving.catalogue.topic_catalogue import Catalogue
from nextpick.serving.feed_router import FeedRouter
from nextpick.serving.feed_set import FeedSet
from nextpick.serving.loaded_release import LoadedRelease
from nextpick.serving.online.counts import OnlineCounts
from nextpick.serving.pipeline import build_pipeline
from nextpick.serving.release_loader import ActiveReleases
from nextpick.sessions.session import Interaction, Profile, Session
from nextpick.sessions.sessionizer import ProfileUpdate, Sessionizer, SessionUpdate
from nextpick.utils.arrays import Ints

MAX_BATCH_SIZE = 32  # events
HOUR_SECONDS = 3600
COUNTING_WINDOW_SECONDS = 12 * HOUR_SECONDS  # older training events have decayed to almost nothing

_decode_recommendation = msgspec.json.Decoder(Recommendation).decode


class StreamEvent(NamedTuple):
    event: Event
    session_index: int
    case_index: int  # of the case that scores the list after this event, or -1
    ends_session: bool


class StreamReplay:
    """Each `predict_*` method returns [cases, count] indices into `cases.item_table`, padded with 0."""

    def __init__(self, sessions: pl.DataFrame, cases: NextItemCases, settings: Settings, count: int) -> None:
        """`cases` were built from `sessions`."""
        self._cases, self._settings = cases, msgspec.structs.replace(settings, count=count)
        case_indices = np.full(sessions.height, -1)
        case_indices[cases.target_rows - 1] = np.arange(len(cases))
        self._events = (
            sessions.with_columns(case_index=case_indices, ends_session=pl.col("session").is_last_distinct())
            .sort(TIME_ORDER, maintain_order=True)
            # In a log with no timestamps, events are a second apart.
            .with_columns(pl.col("timestamp").forward_fill().backward_fill().fill_null(pl.int_range(pl.len())))
        )
        timestamps = sessions["timestamp"]
        start_time = timestamps.filter(sessions["is_target"]).min()
        self._case_hours = ((timestamps.gather(cases.target_rows) - start_time) // HOUR_SECONDS + 1).fill_null(0)

    def predict_with_feed(
        self, name: str, release: LoadedRelease, side_features: SideFeatures, has_ranker: bool
    ) -> Ints:
        """Return the lists that a new worker publishes for the feed `name`, given the items of `side_features`."""
        settings, catalogue = msgspec.structs.replace(self._settings, online_ranker=has_ranker), Catalogue()
        for item in side_features.items.values():
            catalogue.put_item(item)
        router = FeedRouter(name, settings, catalogue, counts := OnlineCounts())
        router.install_releases(ActiveReleases(release))
        feeds, lists = FeedSet([router], counts), self._allocate_lists()
        for updates, ended_sessions in self._apply_events(has_profiles=router.feed.based_on == "user"):
            [batch] = feeds.process_updates(updates).recommendations
            for record in map(_decode_recommendation, batch.values):
                self._store_list(lists, int(record.id), router.get_pipeline().groups.get_primary_ids(record.items))
            for session in ended_sessions:
                router.evict_cache_entry(session)
        return lists

    def predict_with_counting(self, training_sessions: pl.DataFrame) -> Ints:
        """Return the lists of `CountingBaseline`, with the exclusions of the default feed.

        It first counts the last hours of `training_sessions`, which must have only positive events.
        """
        pipeline = build_pipeline(None, self._settings, feed=self._settings.get_feed(DEFAULT_FEED))
        baseline, lists = CountingBaseline(self._settings.count), self._allocate_lists()
        transitions = _select_last_transitions(training_sessions, end_time=self._events["timestamp"][0])
        for item_id, previous_item_id, timestamp in transitions.iter_rows():
            baseline.add_event(item_id, previous_item_id, timestamp)
        last_item_ids: dict[int, str] = {}  # by session index
        for event, session_index, case_index, _ in self._iter_events():
            interaction = Interaction(event.item_id, event.event_type, event.timestamp, rating=event.rating)
            if pipeline.feedback.is_positive(interaction):
                baseline.add_event(event.item_id, last_item_ids.get(session_index), event.timestamp)
                last_item_ids[session_index] = event.item_id
            if case_index >= 0:
                [chunk] = pipeline.encode_queries([self._cases.queries[case_index]], pipeline.rules.exclude_bought)
                item_ids = baseline.recommend_items(last_item_ids.get(session_index, ""), *chunk.excluded_item_ids)
                self._store_list(lists, case_index, item_ids)
        return lists

    def summarize_hours(self, lists: Ints, cutoffs: Sequence[int]) -> dict[int, dict[str, float]]:
        """Return the recall and MRR of `lists` in each hour that has a case. Hour 1 starts at the first test event."""
        cases = pl.DataFrame({"hour": self._case_hours.cast(pl.Int64), "rank": find_target_ranks(self._cases, lists)})
        ranks_by_hour = cases.filter(pl.col("hour") > 0).group_by("hour").agg("rank").sort("hour")
        return {hour: summarize_ranks(np.array(ranks), cutoffs) for hour, ranks in ranks_by_hour.iter_rows()}

    def _apply_events(self, has_profiles: bool) -> Iterator[tuple[list[SessionUpdate], list[Session]]]:
        """Yield each batch's updates, whose `response_id` is their case index, and the sessions that end in it."""
        # The events are already split into sessions.
        sessionizer = Sessionizer(inf, self._settings.create_event_types())
        sessions, profiles = defaultdict[int, Session](Session), defaultdict[str, Profile](Profile)
        for batch in self._iter_batches():
            updates = []
            for event, session_index, case_index, _ in batch:
                if update := sessionizer.apply_event(event, sessions[session_index], event.timestamp, str(case_index)):
                    updates.append(update)
                    if has_profiles and event.user_id:
                        profile_update, profile = ProfileUpdate.from_session_update(update), profiles[event.user_id]
                        updates.append(sessionizer.apply_profile_update(profile_update, profile, str(case_index)))
            yield updates, [sessions.pop(each.session_index) for each in batch if each.ends_session]

    def _iter_batches(self) -> Iterator[list[StreamEvent]]:
        """A batch has at most one event of a session, so no list is computed after its target has been counted."""
        batch: dict[int, StreamEvent] = {}
        for event in self._iter_events():
            if len(batch) == MAX_BATCH_SIZE or event.session_index in batch:
                yield list(batch.values())
                batch = {}
            batch[event.session_index] = event
        yield list(batch.values())

    def _iter_events(self) -> Iterator[StreamEvent]:
        events = starmap(Event, self._events.select(Event.__struct_fields__).iter_rows())
        return map(StreamEvent, events, *self._events.select("session", "case_index", "ends_session"), strict=True)

    def _allocate_lists(self) -> Ints:
        return np.zeros((len(self._cases), self._settings.count), np.int64)

    def _store_list(self, lists: Ints, case_index: int, item_ids: Sequence[str]) -> None:
        if case_index >= 0:
            lists[case_index, : len(item_ids)] = self._cases.item_table.get_indices(item_ids)


def _select_last_transitions(sessions: pl.DataFrame, end_time: float) -> pl.DataFrame:
    """Return the item id, the one before it and the timestamp of each event in the window before `end_time`."""
    events = sessions.with_columns(previous_item_id=pl.col("item_id").shift().over("session")).sort(TIME_ORDER)
    timestamp = pl.col("timestamp").fill_null(end_time + pl.int_range(pl.len()) - pl.len())  # a second apart
    events = events.select("item_id", "previous_item_id", timestamp).sort("timestamp", maintain_order=True)
    return events.filter(pl.col("timestamp").is_between(end_time - COUNTING_WINDOW_SECONDS, end_time))
