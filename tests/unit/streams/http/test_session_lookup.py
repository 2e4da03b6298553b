import msgspec
from aiohttp.test_utils import make_mocked_request

from nextpick.config.settings import Settings
from nextpick.serving.catalogue.topic_catalogue import Catalogue
from nextpick.serving.feed_router import FeedRouter
from nextpick.serving.online.counts import OnlineCounts
from nextpick.sessions.session import Interaction
from nextpick.sessions.store import StoredSession
from nextpick.streams.http.session_lookup import STATE_PATH, SessionLookup
from nextpick.streams.worker.metrics import WorkerMetrics


class SingleSessionTable:
    partition_count, owned_partitions = 1, (0,)

    def get_active_session(self, partition, key):
        session = StoredSession(user_id="u7")
        session.add_interaction(Interaction("item-1", "view", 5.0))
        return session


async def test_state_response_keeps_keys_of_released_workers():
    routers = {"next": FeedRouter("next", Settings(), Catalogue(), OnlineCounts())}
    lookup = SessionLookup(SingleSessionTable(), routers, WorkerMetrics(), None, lambda: True, lambda partition: [])
    response = await lookup.handle_get(make_mocked_request("GET", f"{STATE_PATH}?key=s"))
    assert msgspec.msgpack.decode(response.body) == {
        "clicks": [["item-1", "view", 5.0, None, None, None]],
        "length": 1,
        "user_id": "u7",
        "trials": {"next": 0},
        "snapshot": None,
        "archive": b"",
    }
