"""Test cases: recommendation queries, and the target items that their lists should contain."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import starmap
from math import inf, nan

import numpy as np
import polars as pl

from nextpick.config.event_types import EventTypes
from nextpick.config.settings import Settings
from nextpick.data.event_labels import EventLabels
from nextpick.errors import NextpickError
from nextpick.evaluation.confidence_intervals import Doubles
from nextpick.evaluation.splits import ANONYMOUS_PREFIX, TIME_ORDER, TrainTestSplit
from nextpick.features.vocabulary import VocabularyIndex
from nextpick.records.events import Event
from nextpick.serving.batches import RecommendationQuery
from nextpick.serving.loaded_release import LoadedRelease
from nextpick.sessions.session import MAX_SESSION_EVENTS, Interaction, Profile, Session
from nextpick.sessions.sessionizer import ProfileUpdate, Sessionizer
from nextpick.utils.arrays import Floats, Ints

MISS_RANK = 1 << 30  # of a target that is not in its list


class ItemTable:
    """Item indices that are the same for every model. Index 0 is padding, or an item that is not in `ids`."""

    def __init__(self, catalogue_ids: Iterable[str], target_ids: Iterable[str] = ()) -> None:
        """The catalogue takes the indices 1 to `catalogue_size`, and the targets that it lacks follow."""
        catalogue = dict.fromkeys(catalogue_ids)
        self.catalogue_size, self.ids = len(catalogue), ["", *catalogue | dict.fromkeys(target_ids)]
        self._indices = {item_id: index for index, item_id in enumerate(self.ids)}

    def get_indices(self, item_ids: Iterable[str]) -> Ints:
        return np.array([self._indices.get(item_id, 0) for item_id in item_ids], np.int64)


@dataclass(frozen=True)
class Cases:
    """A case is a query with one or more targets. The targets are sorted by case."""

    item_table: ItemTable
    queries: Sequence[RecommendationQuery]
    cluster_indices: Ints  # [cases]; the session or user
    target_cases: Ints  # [targets]; indices into `queries`
    target_items: Ints  # [targets]; indices into `item_table`
    target_values: Doubles  # [targets]; ratings, or NaN

    def __len__(self) -> int:
        return len(self.queries)

    @cached_property
    def target_counts(self) -> Ints:
        return np.bincount(self.target_cases, minlength=len(self.queries))

    def get_targets(self, case_indices: Ints) -> Ints:
        """Return the indices [cases, any] of each case's targets, padded with -1."""
        counts, starts = self.target_counts[case_indices, None], self.target_cases.searchsorted(case_indices)
        offsets = np.arange(counts.max())
        return np.where(offsets < counts, starts[:, None] + offsets, -1)

    def index_targets(self, index: VocabularyIndex) -> Ints:
        """Return each target's item index in a release, or 0 if the release does not know it."""
        return index.get_item_indices(self.item_table.ids)[self.target_items]


@dataclass(frozen=True)
class RankingCases(Cases):
    """The targets of each case are sorted by item index."""

    excluded_item_ids: Sequence[Collection[str]] | None = None  # by case; they replace the feed's `exclude`

    def find_targets(self, case_indices: Ints, lists: Ints) -> Ints:
        """Return the target index of each item of `lists` [cases, any], or -1 if it is not a target of its case."""
        keys = case_indices[:, None] * len(self.item_table.ids) + lists
        targets = self._target_keys.searchsorted(keys).clip(max=len(self._target_keys) - 1)
        return np.where(self._target_keys[targets] == keys, targets, -1)

    @cached_property
    def _target_keys(self) -> Ints:
        return self.target_cases * len(self.item_table.ids) + self.target_items


@dataclass(frozen=True, kw_only=True)
class NextItemCases(RankingCases):
    """Each case is a prefix of a session, and its one target is the next interaction."""

    targets: Sequence[Interaction]
    target_rows: Ints  # [targets]; indices into the frame of sessions

    def get_target_values(self, release: LoadedRelease, settings: Settings) -> Floats:
        """Return each target's rating, with NaN if it is missing or an outlier, or else its event weight."""
        if not release.index.vocabulary.has_ratings:
            types = settings.create_event_types(release.index.vocabulary.negative_below)
            levels = np.array([types.get_meaning(each.event_type).level for each in self.targets], np.float32)
            return np.where((levels == 0) | (self.target_values < types.min_positive_rating), np.float32(nan), levels)
        (min_rating, max_rating), ratings = release.rating_range, self.target_values
        return np.where((min_rating <= ratings) & (ratings <= max_rating), ratings, nan).astype(np.float32)


def iter_interactions(events: pl.DataFrame) -> Iterator[Interaction]:
    columns = events.select(Interaction.__struct_fields__).with_columns(pl.col("timestamp").fill_null(nan))
    return starmap(Interaction, columns.iter_rows())


def build_next_item_cases(
    sessions: pl.DataFrame,
    min_prefix: int = 1,
    earlier_sessions: pl.DataFrame | None = None,
    item_table: ItemTable | None = None,
    target_filter: pl.Expr | bool = True,
    is_eligible: pl.Expr | bool = True,
) -> NextItemCases:
    """Make a case of each event that meets `target_filter` and follows at least `min_prefix` others in its session.

    `earlier_sessions` fill the users' profiles. An event that fails `is_eligible`, such as a negative one, is in the
    later queries, but is not a target and does not count towards `min_prefix`.
    """
    has_prefix = pl.col("is_eligible").cum_sum().over("session") > min_prefix
    sessions = sessions.with_columns(is_eligible=is_eligible)
    sessions = sessions.with_columns(is_target=pl.col("is_eligible") & has_prefix & target_filter)
    targets = sessions.filter("is_target")
    item_table = item_table or ItemTable(targets["item_id"].unique(maintain_order=True))
    return NextItemCases(
        item_table,
        list(_replay_sessions(sessions, earlier_sessions)),
        cluster_indices=targets["session"].to_numpy(),
        target_cases=np.arange(targets.height),
        target_items=item_table.get_indices(targets["item_id"]),
        target_values=targets["rating"].fill_null(nan).to_numpy(),
        targets=list(iter_interactions(targets)),
        target_rows=np.flatnonzero(sessions["is_target"]),
    )


def build_topn_cases(split: TrainTestSplit, item_table: ItemTable, labels: EventLabels) -> RankingCases:
    """Make a case of each user who has a positive test item that is not among their positive training items."""
    pair = ["user_key", "item_id"]
    test_pairs = split.test.sort(TIME_ORDER).group_by(pair).agg(is_negative=labels.is_negative_pair)
    test = split.test.filter(labels.is_positive).join(
        test_pairs.filter("is_negative"), pair, "anti", maintain_order="left"
    )
    train = split.train.filter(labels.is_positive)
    targets = test.unique(pair, keep="last", maintain_order=True).join(train, pair, "anti")
    if targets.is_empty():
        raise NextpickError("The test set has no liked item that is new to its user, so there is nothing to predict.")
    targets = targets.with_columns(item=item_table.get_indices(targets["item_id"])).sort("user_key", "item")
    user_keys = targets["user_key"].unique(maintain_order=True)
    return RankingCases(
        item_table,
        build_user_queries(split.train, user_keys),
        cluster_indices=np.arange(len(user_keys)),
        target_cases=targets["user_key"].rle_id().to_numpy().astype(np.int64),
        target_items=targets["item"].to_numpy(),
        target_values=targets["rating"].fill_null(nan).to_numpy(),
        excluded_item_ids=_collect_item_ids(train, user_keys),
    )


def build_last_item_cases(split: TrainTestSplit, item_table: ItemTable, labels: EventLabels) -> RankingCases:
    """Make a case of each positive test event. It follows its user's training events, whose items are excluded."""
    targets = split.test.filter(labels.is_positive)
    if targets.is_empty():
        raise NextpickError("The test set has no positive event, so there is nothing to predict.")
    return RankingCases(
        item_table,
        build_user_queries(split.train, targets["user_key"]),
        cluster_indices=targets["user_key"].rank("dense").to_numpy().astype(np.int64),
        target_cases=np.arange(targets.height),
        target_items=item_table.get_indices(targets["item_id"]),
        target_values=targets["rating"].fill_null(nan).to_numpy(),
        excluded_item_ids=_collect_item_ids(split.train, targets["user_key"]),
    )


def build_user_queries(train: pl.DataFrame, user_keys: pl.Series) -> list[RecommendationQuery]:
    """Return a query of each user's last session in `train`. The release stores the rest of a user's history."""
    events = train.filter(pl.col("user_key").is_in(user_keys.implode())).sort(TIME_ORDER)
    events = events.filter(pl.col("session") == pl.col("session").last().over("user_key"))
    events = events.group_by("user_key", maintain_order=True).tail(MAX_SESSION_EVENTS)
    sessions: defaultdict[str, list[Interaction]] = defaultdict(list)
    for key, interaction in zip(events["user_key"], iter_interactions(events), strict=True):
        sessions[key].append(interaction)
    return [RecommendationQuery(sessions[key], None if key.startswith(ANONYMOUS_PREFIX) else key) for key in user_keys]


def _collect_item_ids(events: pl.DataFrame, user_keys: pl.Series) -> list[set[str]]:
    """Return the item ids in `events` of each of `user_keys`. Equal keys share one set."""
    by_user = events.filter(pl.col("user_key").is_in(user_keys.implode())).group_by("user_key").agg("item_id")
    item_ids = defaultdict(set, {key: set(each) for key, each in by_user.iter_rows()})
    return [item_ids[key] for key in user_keys]


def _replay_sessions(sessions: pl.DataFrame, earlier_sessions: pl.DataFrame | None) -> Iterator[RecommendationQuery]:
    """Apply `sessions` as a worker would, and yield the query that precedes each event whose `is_target` is true."""
    profiles: defaultdict[str, Profile] = defaultdict(Profile)
    if earlier_sessions is not None:
        earlier = earlier_sessions.filter(pl.col("user_id").is_in(sessions["user_id"].drop_nulls().implode()))
        for user_id, interaction in zip(earlier["user_id"], iter_interactions(earlier), strict=True):
            profiles[user_id].add_interaction(interaction)
    # The events are already split into sessions, and the configured passive types are already dropped.
    sessionizer = Sessionizer(session_timeout=inf, event_types=EventTypes(passive_types=""))
    session, profile = Session(), list[Interaction]()
    events = sessions.select(Event.__struct_fields__).with_columns(pl.col("timestamp").fill_null(nan)).iter_rows()
    rows = zip(starmap(Event, events), sessions["session"].is_first_distinct(), sessions["is_target"], strict=True)
    for event, is_first, is_target in rows:
        if is_first:
            session, profile = Session(), []
        if is_target:
            yield RecommendationQuery(session.get_interactions(), session.user_id, profile)
        if (update := sessionizer.apply_event(event, session, now=event.timestamp)) and event.user_id:
            # To bound memory, queries share one copy of the profile for as long as their session holds all the rest.
            if update.is_login or update.appended_after is None:
                profile = profiles[event.user_id].get_interactions()
            sessionizer.apply_profile_update(ProfileUpdate.from_session_update(update), profiles[event.user_id])
