"""Serving with no Kafka: pipelines, and a stream of events through the sessionizer and a feed router."""

from collections import defaultdict
from itertools import batched
from typing import NamedTuple

import msgspec

from nextpick.config.rules import Rules
from nextpick.config.settings import Settings
from nextpick.records.events import Event, Recommendation, serialize_context
from nextpick.serving.batches import RecommendationQuery
from nextpick.serving.catalogue.topic_catalogue import Catalogue
from nextpick.serving.feed_router import FeedRouter
from nextpick.serving.feed_set import FeedSet
from nextpick.serving.loaded_release import LoadedRelease
from nextpick.serving.online.counts import OnlineCounts
from nextpick.serving.online.observations import Observation
from nextpick.serving.pipeline import build_pipeline
from nextpick.serving.release_loader import ActiveReleases
from nextpick.serving.serialization import serialize_lists
from nextpick.sessions.session import Profile, Session
from nextpick.sessions.sessionizer import ProfileUpdate, Sessionizer
from tests.support.synthetic_events import (
    ITEM_COUNT,
    START_TIME,
    build_item_metadata,
    generate_ring_rows,
    make_interaction,
)


class View(NamedTuple):
    """An event on `item-<item>`, `seconds` after START_TIME."""

    session_id: str
    item: int | str
    seconds: float = 0
    event_id: str | None = None
    user_id: str | None = None
    event_type: str = "view"
    rating: float | None = None
    market: str | None = None


def load_pipeline(release, **settings):
    return build_pipeline(LoadedRelease(release, Settings(**settings)), Settings(**settings))


def recommend_item_ids(pipeline, queries, count):
    return serialize_lists(pipeline.recommend_batch(queries, count)).items


def recommend_from_scratch(release, interactions, **settings):
    query = RecommendationQuery(interactions)
    return recommend_item_ids(load_pipeline(release, **settings), [query], settings.get("count", 20))[0]


def parse_item_numbers(item_ids):
    return [int(item_id.removeprefix("item-")) for item_id in item_ids]


class StreamHarness:
    """One feed of a worker. Profile updates go straight to their profiles."""

    def __init__(self, release=None, feed="next", **settings):
        self.settings, self.catalogue, self.counts = Settings(**settings), Catalogue(), OnlineCounts()
        self.router = FeedRouter(feed, self.settings, self.catalogue, self.counts)
        self.feeds = FeedSet([self.router], self.counts)
        self.sessions, self.profiles = defaultdict(Session), defaultdict(Profile)
        self.live = release and self.load_release(release)
        self.install_releases(self.live)

    def load_release(self, release):
        return LoadedRelease(release, self.settings)

    def install_releases(self, *releases, **named_releases):
        self.router.install_releases(ActiveReleases(*releases, **named_releases))

    def describe_all_items(self):
        for number in range(ITEM_COUNT):
            self.catalogue.put_item(build_item_metadata(number))
        return self

    def add_trending_items(self, item_ids):
        """Count each of `item_ids` as the first event of a new visitor."""
        self.counts.add_observations([Observation(START_TIME, [each], tag) for tag, each in enumerate(item_ids, 1)])

    def send_views(self, *views):
        """Process one batch, given as the fields of `View`, and return the records as a consumer reads them."""
        sessionizer, updates = Sessionizer.from_settings(self.settings), []
        for view in (View(*fields) for fields in views):
            event = Event(
                f"item-{view.item}",
                view.event_type,
                START_TIME + view.seconds,
                view.market and serialize_context({"market": view.market}),
                view.event_id,
                view.session_id,
                view.user_id,
                rating=view.rating,
            )
            if update := sessionizer.apply_event(event, self.sessions[view.session_id], now=START_TIME):
                updates.append(update)
                if view.user_id:
                    profile_update = ProfileUpdate.from_session_update(update)
                    updates.append(sessionizer.apply_profile_update(profile_update, self.profiles[view.user_id]))
        [batch] = self.feeds.process_updates(updates).recommendations
        return [msgspec.json.decode(value, type=Recommendation) for value in batch.values]

    def activate_ranker(self):
        """Send sessions in which item n is followed by item n + 17, which the online ranker learns."""
        events = generate_ring_rows(17, session_count=600, session_prefix="shifted")
        for batch in batched(events, 32, strict=False):
            self.send_views(*((event["session_id"], event["item_id"].removeprefix("item-")) for event in batch))
        assert self.router.ranker_model.gain.is_active
        return self

    def request_items(self, *items, count=10, **rules):
        """Return the live list for a session of `items`, each an item number or an interaction."""
        session = [make_interaction(f"item-{item}") if isinstance(item, int | str) else item for item in items]
        request_rules = msgspec.convert(rules, Rules) if rules else None
        ranked = self.router.get_pipeline().recommend_batch([RecommendationQuery(session)], count, request_rules)
        [item_ids], [scores] = serialize_lists(ranked)
        assert len(scores) == len(item_ids) and scores == sorted(scores, reverse=True)
        return item_ids

    def match_new_items(self):
        while self.router.get_pipeline().cold_start.match_pending_items():
            pass
