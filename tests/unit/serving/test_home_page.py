import json
import time
from unittest.mock import patch

import pytest

from nextpick.config.settings import Settings
from nextpick.recommender import Recommender
from nextpick.releases.artifacts import get_pseudonyms, load_release
from nextpick.serving.loaded_release import LoadedRelease
from nextpick.serving.release_loader import ActiveReleases
from nextpick.serving.requests import RecommendationRequest
from nextpick.sessions.short_profiles import MAX_SHORT_PROFILE_EVENTS
from nextpick.sessions.store import get_profile_key
from nextpick.storage.erasures import ErasureLog
from nextpick.storage.history import History
from nextpick.storage.object_store import ObjectStore
from nextpick.streams.http.recommendations import RecommendationHandler
from nextpick.streams.http.session_lookup import SessionLookup
from tests.support.processor_harness import ProcessorHarness, make_consumer_record
from tests.support.synthetic_events import build_event_frame, generate_ring_rows, train_release


class WorkerHarness(ProcessorHarness):
    def __init__(self, release, changelog=()):
        super().__init__(settings := Settings(), changelog)
        self.routers["next"].install_releases(ActiveReleases(LoadedRelease(release, settings)))
        lookup = SessionLookup(self.table, self.routers, self.metrics, None, lambda: True, lambda partition: ())
        self._handler = RecommendationHandler(settings, self.routers, lookup, self.metrics, self.table.page_cache)
        self._offset = 0

    def send_events(self, *events):
        """Process events of the user `u`, each an item number or a dict of fields, and then their profile updates."""
        for event in events:
            fields = {"user_id": "u", "session_id": "old"} | (event if isinstance(event, dict) else {"item_id": event})
            value = json.dumps(fields | {"item_id": f"item-{fields['item_id']}"}).encode()
            self._offset += 1
            self.process_records(self.topics.events, [make_consumer_record(self._offset, value, None, time.time())])
            for _, forwarded, _ in self.producer.pop_records(self.topics.forwarded):
                self.process_records(self.topics.forwarded, [make_consumer_record(self._offset, forwarded)])

    async def request_items(self, **fields):
        return (await self._handler.answer_request(RecommendationRequest(**fields))).items


@pytest.fixture(scope="module")
def release_with_users():
    rows = [row | {"user_id": f"user-{row['session_id']}"} for row in generate_ring_rows(1, has_timestamps=True)]
    last_items = {row["user_id"]: int(row["item_id"].removeprefix("item-")) for row in rows}
    return train_release(build_event_frame(rows), ["gru"]), last_items


@pytest.mark.parametrize("session_id", [None, "new"])
async def test_home_page_follows_the_users_previous_session(ascending_release, session_id):
    (worker := WorkerHarness(ascending_release)).send_events(30, 31)
    assert (await worker.request_items(user_id="u", session_id=session_id))[0] == "item-32"


async def test_home_page_includes_events_from_before_the_login(ascending_release):
    worker = WorkerHarness(ascending_release)
    worker.send_events({"item_id": 31, "user_id": None}, {"item_id": 5, "event_type": "dislike"})
    item_ids = await worker.request_items(user_id="u", count=60)
    assert (item_ids[0], "item-5" in item_ids) == ("item-32", False)


async def test_home_page_survives_a_restart(ascending_release):
    (worker := WorkerHarness(ascending_release)).send_events(30, 31)
    restarted = WorkerHarness(ascending_release, await worker.write_checkpoint())
    restarted.state.checkpoint_time = time.time()  # The harness dates its changelog records to 1970.
    assert (await restarted.request_items(user_id="u"))[0] == "item-32"


async def test_session_with_events_ignores_the_profile(ascending_release):
    (worker := WorkerHarness(ascending_release)).send_events(30, 31)
    assert await worker.request_items(user_id="u", item_id="item-7") == await worker.request_items(item_id="item-7")


async def test_profile_stays_short_with_no_user_feed(ascending_release):
    (worker := WorkerHarness(ascending_release)).send_events(*range(50))
    assert worker.state.profiles[get_profile_key("u")].interaction_count <= MAX_SHORT_PROFILE_EVENTS
    assert (await worker.request_items(user_id="u"))[0] == "item-50"


async def test_request_without_ids_stores_nothing_about_the_visitor(ascending_release):
    worker = WorkerHarness(ascending_release)
    assert (await worker.request_items(items=("item-6",), item_id="item-7"))[0] == "item-8"
    assert await worker.write_checkpoint() == []
    assert (dict(worker.producer.records), worker.table.count_sessions(), worker.table.count_profiles()) == ({}, 0, 0)


async def test_erasure_deletes_only_the_erased_users_paged_lists(ascending_release, tmp_path):
    erasures = ErasureLog(ObjectStore(str(tmp_path)))
    with patch("tests.support.processor_harness.ErasureLog", return_value=erasures):
        worker = WorkerHarness(ascending_release)
    for user_id in "erased", "kept":
        await worker.request_items(user_id=user_id, offset=0)
    erasures.add_erasure(["erased"])
    worker.table.apply_erasures()
    assert len(worker.table.page_cache) == 1


async def test_home_page_of_a_user_from_the_training_data_is_personal(release_with_users):
    release, last_items = release_with_users
    worker, user_ids = WorkerHarness(release), list(last_items)[:20]
    first_items = [(await worker.request_items(user_id=user_id))[0] for user_id in user_ids]
    assert first_items == [f"item-{(last_items[user_id] + 1) % 60}" for user_id in user_ids]


def test_erased_user_leaves_the_release(release_with_users, save_releases, tmp_path):
    from nextpick.records.metadata import SideFeatures
    from nextpick.training.scrubbing import scrub_releases

    release, last_items = release_with_users
    store, (erased, kept, *_) = save_releases(tmp_path, release).store, last_items
    ErasureLog(store).add_erasure([erased])
    recommender = Recommender.load(tmp_path, use_kafka=False)
    assert [recommender.recommend(user_id=user_id).model for user_id in (erased, kept)] == ["popular", "gru"]
    scrub_releases(History(store), SideFeatures(), Settings(store=str(tmp_path)))
    pseudonyms = get_pseudonyms(load_release(store, "next", release.manifest.id).files)
    assert sum(pseudonym < 0 for pseudonym in pseudonyms) == 1
