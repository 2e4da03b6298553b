"""Serves one feed's stream: assigns each session to the live or the canary release, and samples for the shadow."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple, Self

from msgspec.structs import replace

from nextpick.config.feeds import DEFAULT_FEED
from nextpick.config.rules import Rules
from nextpick.config.settings import Settings
from nextpick.experiments.assignment import NO_ASSIGNMENT, CanaryAssignment, assign_variant
from nextpick.experiments.online_metrics import OnlineMetrics, Role
from nextpick.records.markets import read_market
from nextpick.serving.batches import RecommendationQuery
from nextpick.serving.catalogue.topic_catalogue import Catalogue
from nextpick.serving.loaded_release import LoadedRelease
from nextpick.serving.online.counts import OnlineCounts
from nextpick.serving.online.model import RankerModel
from nextpick.serving.pipeline import RecommendationPipeline, build_pipeline
from nextpick.serving.release_loader import ActiveReleases
from nextpick.serving.shadow import ShadowScorer
from nextpick.serving.variant import RoutedUpdate, ServingVariant
from nextpick.sessions.session import FeedState, Interaction, Session
from nextpick.sessions.sessionizer import SessionUpdate


class Route(NamedTuple):
    variant: ServingVariant
    metrics: OnlineMetrics


class RecommendationBatch(NamedTuple):
    """The updates that a feed answers, and the JSON of its `Recommendation` for each."""

    updates: Sequence[SessionUpdate]
    values: list[bytes]
    fallback_count: int

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        updates, values, fallback_counts = zip(*batches, strict=True)
        return cls(list(chain(*updates)), list(chain(*values)), sum(fallback_counts))


class FeedRouter:
    def __init__(self, name: str, settings: Settings, catalogue: Catalogue, counts: OnlineCounts) -> None:
        self.name, self.feed = name, settings.get_feed(name)
        self._settings, self._catalogue, self._counts = settings, catalogue, counts
        self.ranker_model = RankerModel() if settings.online_ranker and self.feed.based_on == "session" else None
        self.releases = ActiveReleases()
        self.shadow: ShadowScorer | None = None
        self.variants = [self._build_variant(None)]  # the live one, and then the canary if there is one
        self._default_route = Route(self.variants[0], OnlineMetrics(None, "live"))
        self._canary_routes: dict[int, Route] = {}  # by FeedState.canary_assignment
        self._retired_metrics: list[OnlineMetrics] = []

    def recommend_batch(self, updates: Sequence[SessionUpdate]) -> RecommendationBatch:
        """Answer those of `updates` that this feed reads, in order."""
        if self.feed.based_on == "user":  # an event with a user is answered once it has reached that user's profile
            updates = [update for update in updates if update.is_profile_update or update.event.user_id is None]
        else:
            updates = [update for update in updates if not update.is_profile_update]
        batch, states_to_evict = self._route_updates(updates)
        if len(self.variants) == 1:
            values, fallback_count = self.variants[0].recommend_batch(batch)
        else:
            by_variant, fallback_count = {}, 0
            for variant in self.variants:
                serialized = variant.recommend_batch([routed for routed in batch if routed.variant is variant])
                by_variant[variant] = iter(serialized.values)
                fallback_count += serialized.fallback_count
            values = [next(by_variant[routed.variant]) for routed in batch]
        for state in states_to_evict:
            self._free_cache_row(state)
        return RecommendationBatch(updates, values, fallback_count)

    def install_releases(self, releases: ActiveReleases) -> None:
        """Switch to `releases` between batches. A session rebuilds its hidden state at its next event."""
        self._retired_metrics += self._list_metrics()
        variants = {variant.pipeline.release: variant for variant in self.variants}
        self.variants = [live := variants.get(releases.live) or self._build_variant(releases.live)]
        self._default_route, self._canary_routes = self._build_route(live, "live", 0), {}
        if releases.canary and releases.canary_config:
            self.variants.append(canary := variants.get(releases.canary) or self._build_variant(releases.canary))
            number = releases.canary_config.number
            self._canary_routes = {
                CanaryAssignment(number, "canary").encode(): self._build_route(canary, "canary", number),
                CanaryAssignment(number, "control").encode(): self._build_route(live, "control", number),
            }
        self.releases, self.shadow = releases, None
        if releases.shadow:
            pipeline = self._build_pipeline(releases.shadow, ranker_model=None)
            self.shadow = ShadowScorer(pipeline, self._settings.shadow_percent, self._settings.count)

    def set_rules(self, rules: Rules) -> None:
        self.feed = replace(self.feed, rules=rules)
        for variant in self.variants:
            variant.pipeline.set_rules(rules)
        if self.shadow:
            self.shadow.pipeline.set_rules(rules)

    def get_pipeline(self, canary_assignment: int = NO_ASSIGNMENT) -> RecommendationPipeline:
        return self._canary_routes.get(canary_assignment, self._default_route).variant.pipeline

    def is_positive(self, interaction: Interaction) -> bool:
        """Return whether `interaction` is positive on the rating scale of the live release."""
        return self.get_pipeline().feedback.is_positive(interaction)

    def get_feed_state(self, session: Session) -> FeedState:
        return session if self.name == DEFAULT_FEED else session.get_feed_state(self.name)

    def evict_cache_entry(self, session: Session) -> None:
        """Free what this feed caches for a session or a profile."""
        self._free_cache_row(self.get_feed_state(session))

    def drain_metrics(self) -> list[OnlineMetrics]:
        """Return what was counted since the last call."""
        all_metrics, self._retired_metrics = [*self._retired_metrics, *self._list_metrics()], []
        return [metrics.drain_counts() for metrics in all_metrics if metrics.case_count and metrics.release_id]

    def _route_updates(self, updates: Sequence[SessionUpdate]) -> tuple[list[RoutedUpdate], list[FeedState]]:
        """Return each update with its variant and query, and the states whose cache rows end with this batch."""
        batch, states_to_evict = [], []
        is_default, is_based_on_user = self.name == DEFAULT_FEED, self.feed.based_on == "user"
        for update in updates:
            state = update.owner if is_default else update.owner.get_feed_state(self.name)
            cached_time, viewed = update.appended_after, None if update.is_passive else update.interaction
            if update.session_length == 1 and viewed is not None:
                state.canary_assignment = self._assign_variant(update) if self._canary_routes else NO_ASSIGNMENT
            elif self.shadow and cached_time is not None and viewed is not None:
                self.shadow.sample_update(update)
            variant, metrics = self._canary_routes.get(state.canary_assignment, self._default_route)
            if state.cache_id != variant.cache_id:
                if state.cache_id:
                    states_to_evict.append(FeedState(cache_id=state.cache_id, cache_row=state.cache_row))
                state.cache_id, state.cache_row = variant.cache_id, variant.allocate_row()
                if update.session_length > 1 or viewed is None:
                    cached_time = None
            if update.is_transient:
                states_to_evict.append(state)
            user_id = update.event.user_id if is_based_on_user else update.user_id
            query = RecommendationQuery(
                update.session,
                user_id,
                update.profile,
                viewed,
                state.cache_row,
                cached_time,
                update.feedback,
                update.archives,
                update.withheld_item_ids,
                read_market(context) if (context := update.event.context) else None,
            )
            batch.append(RoutedUpdate(update, query, state, variant, metrics))
        return batch, states_to_evict

    def _assign_variant(self, update: SessionUpdate) -> int:
        config = self.releases.canary_config
        assert config is not None
        key = update.event.user_id if update.is_profile_update else update.event.session_key
        return assign_variant(config.number, config.percent, key or "").encode()

    def _free_cache_row(self, state: FeedState) -> None:
        for variant in self.variants:
            if state.cache_id == variant.cache_id:
                variant.free_row(state.cache_row)
                state.cache_id = 0

    def _build_pipeline(
        self, release: LoadedRelease | None, ranker_model: RankerModel | None
    ) -> RecommendationPipeline:
        return build_pipeline(release, self._settings, self._catalogue, self._counts, self.feed, ranker_model)

    def _build_variant(self, release: LoadedRelease | None) -> ServingVariant:
        return ServingVariant(self.name, self._build_pipeline(release, self.ranker_model), self._settings.count)

    def _build_route(self, variant: ServingVariant, role: Role, canary_number: int) -> Route:
        # Sessions refer to their metrics by identity, so metrics that continue must remain the same object.
        new = OnlineMetrics(variant.pipeline.release_id, role, canary_number)
        return Route(variant, next((metrics for metrics in self._retired_metrics if metrics.key == new.key), new))

    def _list_metrics(self) -> list[OnlineMetrics]:
        routes = self._default_route, *self._canary_routes.values()
        return [route.metrics for route in routes] + ([self.shadow.metrics] if self.shadow else [])
