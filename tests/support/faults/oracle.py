"""A sequential replay of the input events, which every output of the workers must agree with. It uses no Kafka."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import batched, chain
from typing import Any, NamedTuple

import msgspec
import numpy as np

from nextpick.config.settings import Settings
from nextpick.releases.artifacts import load_release
from nextpick.serving.batches import FALLBACK_MODEL, RecommendationQuery
from nextpick.serving.loaded_release import LoadedRelease
from nextpick.serving.pipeline import build_pipeline
from nextpick.serving.serialization import serialize_lists
from nextpick.sessions.session import EVICTION_BATCH_SIZE, MAX_SESSION_EVENTS, Interaction
from nextpick.sessions.store import get_profile_key
from nextpick.sessions.withheld_items import WithholdingEntry
from nextpick.storage.object_store import ObjectStore
from nextpick.streams.worker.changelog import PartitionState
from tests.support.load import RecommendationRecord

FEEDS = "next", "for_you"
SETTINGS = Settings()
USER_COUNT = 499
BUYER_INTERVAL = 21  # sessions. It is a multiple of 3, so that each such session has a user.
INVISIBLE_ID = "invisible"  # the event id and item id of aborted or deleted events, which no output may contain
VIOLATIONS = (
    *("unanswered", "wrong session", "wrong recommendations", "two ids", "invisible events seen"),
    *("wrong stored session", "wrong profile", "wrong purchases", "not in the history", "twice in the history"),
)


class ExpectedSession(NamedTuple):
    length: int
    last_timestamp: float


class SampledList(NamedTuple):
    """A list that a worker published, with the interactions that it should have been computed from."""

    interactions: tuple[Interaction, ...]
    item_ids: list[str]
    scores: list[float]


def _is_valid(sampled: SampledList) -> bool:
    """Return whether the list is full, in order of score, and without duplicates and the item in view."""
    item_ids = set(sampled.item_ids) - {sampled.interactions[-1].item_id}
    return len(item_ids) == SETTINGS.count and sampled.scores == sorted(sampled.scores, reverse=True)


class ReplayOracle:
    """Event ids count from 0. Every third session has a user, and every `sample_interval`th has its lists checked.

    Some other sessions begin with a purchase. Each has its own user, so that no checked list depends on a purchase.
    """

    def __init__(
        self, events: Iterator[dict[str, Any]], start_time: float, sample_interval: int, has_ranker: bool
    ) -> None:
        self._events, self._sample_interval, self._has_ranker = events, sample_interval, has_ranker
        self.stream_time_ms = round(start_time * 1000)  # it need not keep up with the wall clock
        self._expected_lengths = array("i")  # of each event's session
        self._record_id_hashes = {feed: array("q") for feed in FEEDS}  # by event id; 0 while unanswered
        self._answered_count = 0
        self._sessions: dict[str, ExpectedSession] = {}
        self._profile_lengths: Counter[str] = Counter()
        self._purchases: set[tuple[str, str]] = set()  # user id and item id
        self._sampled_sessions: dict[str, tuple[Interaction, ...]] = {}
        self._sampled_events: dict[int, tuple[Interaction, ...]] = {}
        self._sampled_lists: defaultdict[str, list[SampledList]] = defaultdict(list)  # by release id
        self.violations = Counter(dict.fromkeys(VIOLATIONS, 0))
        self.statistics: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self._expected_lengths)

    def generate_event(self) -> dict[str, Any]:
        self.stream_time_ms += 1
        event, now = next(self._events) | {"event_id": len(self)}, self.stream_time_ms / 1000
        session_id = event["session_id"]
        length, last_timestamp = self._sessions.get(session_id, (0, now))
        if now - last_timestamp > SETTINGS.session_timeout:
            length = 0
            self.statistics["sessions reused"] += 1
        if (session_number := int(session_id[1:])) % 3 == 0:
            event["user_id"] = f"u{session_number % USER_COUNT}"
            if session_number % BUYER_INTERVAL == 0 and session_number % self._sample_interval:
                event["user_id"] = f"buyer{session_number}"
                if not length:
                    event["event_type"] = "purchase"
                    self._purchases.add((event["user_id"], event["item_id"]))
            self._profile_lengths[event["user_id"]] += 1
        if session_number % self._sample_interval == 0:
            previous = self._sampled_sessions[session_id] if length else ()
            interactions = (*previous, Interaction(event["item_id"], "view", now))
            if len(interactions) > MAX_SESSION_EVENTS:
                interactions = interactions[EVICTION_BATCH_SIZE:]
            self._sampled_sessions[session_id] = self._sampled_events[len(self)] = interactions
        self._sessions[session_id] = ExpectedSession(length + 1, now)
        self._expected_lengths.append(length + 1)
        for hashes in self._record_id_hashes.values():
            hashes.append(0)
        return event

    def generate_invisible_event(self) -> dict[str, Any]:
        """Return an event for the newest session, which the replay omits."""
        self.stream_time_ms += 1
        return {"session_id": next(reversed(self._sessions)), "item_id": INVISIBLE_ID, "event_id": INVISIBLE_ID}

    def count_answered_events(self) -> int:
        """Return how many consecutive events, from the first, every feed has answered."""
        feed_hashes = self._record_id_hashes.values()
        while self._answered_count < len(self) and all(hashes[self._answered_count] for hashes in feed_hashes):
            self._answered_count += 1
        return self._answered_count

    def check_record(self, feed: str, record: RecommendationRecord) -> None:
        if record.event_id == INVISIBLE_ID:
            self.violations["invisible events seen"] += 1
            return
        index, hashes = int(record.event_id), self._record_id_hashes[feed]
        self.statistics["records sent again"] += hashes[index] != 0
        self.violations["two ids"] += hashes[index] not in (0, hash(record.id))
        if record.session_length != self._expected_lengths[index]:
            self.violations["wrong session"] += 1
            self.statistics[f"wrong from event {index // 10_000 * 10_000}"] += 1  # which identifies the fault
        hashes[index] = hash(record.id)
        if feed == "next" and index in self._sampled_events and record.model != FALLBACK_MODEL:
            item_ids, scores = map(msgspec.json.decode, (record.items, record.scores))
            self._sampled_lists[record.release].append(SampledList(self._sampled_events[index], item_ids, scores))

    def check_final_state(
        self, store: ObjectStore, partitions: Iterable[PartitionState], history_counts: Mapping[str, int]
    ) -> None:
        """Call this once every worker has stopped. `history_counts` is the history's row count for each event id."""
        for hashes in self._record_id_hashes.values():
            self.violations["unanswered"] += hashes.count(0)
            # This also counts one record id that was given to two events.
            self.violations["two ids"] += len(hashes) - hashes.count(0) - len(set(hashes) - {0})
        self.violations["invisible events seen"] += history_counts.get(INVISIBLE_ID, 0)
        self.violations["not in the history"] += sum(str(index) not in history_counts for index in range(len(self)))
        self.violations["twice in the history"] += sum(count > 1 for count in history_counts.values())
        self._check_stored_sessions(partitions)
        for release_id, sampled_lists in self._sampled_lists.items():
            self._check_lists(LoadedRelease(load_release(store, "next", release_id), SETTINGS), sampled_lists)

    def check_purchases(self, stored_entries: Iterable[WithholdingEntry]) -> None:
        """Compare the purchases with `stored_entries`, which are the final contents of the withheld topic."""
        stored_purchases = {(entry.user_id, entry.item_id) for entry in stored_entries}
        self.violations["wrong purchases"] += len(self._purchases ^ stored_purchases)
        self.statistics["purchases checked"] += len(self._purchases)

    def _check_stored_sessions(self, partitions: Iterable[PartitionState]) -> None:
        stored_lengths = {
            key: session.length
            for partition in partitions
            for key, session in chain(partition.sessions.items(), partition.profiles.items())
        }
        for session_id, (length, last_timestamp) in self._sessions.items():
            has_timed_out = self.stream_time_ms / 1000 - last_timestamp > SETTINGS.session_timeout
            if has_timed_out and session_id not in stored_lengths:
                self.statistics["sessions expired"] += 1
            else:
                self.violations["wrong stored session"] += stored_lengths.get(session_id) != length
        for user_id, length in self._profile_lengths.items():
            self.violations["wrong profile"] += stored_lengths.get(get_profile_key(user_id)) != length

    def _check_lists(self, release: LoadedRelease, sampled_lists: list[SampledList]) -> None:
        pipeline = build_pipeline(release, SETTINGS)
        for batch in batched(sampled_lists, 1000, strict=False):
            queries = [RecommendationQuery(sampled.interactions) for sampled in batch]
            expected = serialize_lists(pipeline.recommend_batch(queries, SETTINGS.count))
            for sampled, item_ids, scores in zip(batch, expected.items, expected.scores, strict=True):
                # The order of items with equal scores can depend on the batch size.
                is_equal = sampled.item_ids == item_ids or np.allclose(sampled.scores, scores, rtol=1e-3, atol=1e-7)
                self.violations["wrong recommendations"] += not (_is_valid(sampled) if self._has_ranker else is_equal)
                self.statistics["lists reranked"] += not is_equal
        self.statistics["recommendations checked"] += len(sampled_lists)
