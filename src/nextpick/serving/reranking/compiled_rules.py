"""A set of rules, evaluated against the current catalogue for one release."""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from copy import copy
from functools import cached_property
from itertools import compress
from math import inf

import numpy as np

from nextpick.config.rules import ANY_OF, Bounds, Rules
from nextpick.serving.batches import RecommendationQuery
from nextpick.serving.catalogue.attribute_values import normalize_name
from nextpick.serving.catalogue.cold_start import ColdStartItems, ExplorationItems
from nextpick.serving.catalogue.item_groups import ItemGroups
from nextpick.serving.catalogue.release_catalogue import ReleaseCatalogue
from nextpick.serving.loaded_release import LoadedRelease
from nextpick.serving.online.counts import PopularityRanking
from nextpick.serving.reranking.item_pools import ItemPool, ItemPools
from nextpick.serving.reranking.list_constraints import ListConstraints, find_excluded_groups
from nextpick.serving.retrieval.base import ItemFilter
from nextpick.utils.arrays import Ints, Mask

EXPLORATION_SAMPLE_SECONDS = 0.5
MAX_AGE_REFRESH_SECONDS = 1  # how long an item may stay eligible past a `max_age`
BACKFILL_BATCH_SIZE = 256
MAX_CACHED_RANKINGS = 64


class CompiledRules:
    """The rules as they apply in one `market`, until they are stale.

    All of `rule_sets` apply together, so a request can narrow its feed's rules but never relax them.
    """

    def __init__(
        self,
        rule_sets: Sequence[Rules],
        market: str | None,
        catalogue: ReleaseCatalogue,
        release: LoadedRelease | None,
        cold_start: ColdStartItems | None,
        groups: ItemGroups,
        previous: CompiledRules | None = None,
    ) -> None:
        self._catalogue, self._release, self._cold_start = catalogue, release, cold_start
        self.market, self.groups, self._catalogue_version = market, groups, catalogue.topic.version
        conditions = (condition for rules in rule_sets for _, condition in rules.list_conditions())
        has_max_age = any(isinstance(each, Bounds) and each.max_age is not None for each in conditions)
        self._expiry_time = time.time() + MAX_AGE_REFRESH_SECONDS if has_max_age else inf
        self.reorders = any(rules.boosts or rules.at_most for rules in rule_sets)
        self._eligible_mask = catalogue.compute_eligible_mask([rules.where for rules in rule_sets], market)
        self.new_item_mask = self._eligible_mask  # by row, for the items that the release does not know
        if catalogue.has_items:
            self.new_item_mask = self._eligible_mask & catalogue.compute_described_mask()
        self._pool: ItemPool | None = None
        self.pools: ItemPools | None = self._build_pools(rule_sets, previous.pools if previous else None)
        pins = (str(pin) for rules in reversed(rule_sets) for pin in rules.pins)
        self.pins = [
            pin for pin in pins if (catalogue.is_described(pin) or self._is_in_release(pin)) and self.is_eligible(pin)
        ]
        # The lowest cap on an attribute comes last, and so wins.
        caps = ((normalize_name(name), cap) for rules in rule_sets for name, cap in rules.at_most.items())
        self.caps = dict(sorted(caps, key=lambda cap: cap[1], reverse=True))
        boosts = (boost for rules in rule_sets for boost in rules.boosts)
        self._boosts = [(catalogue.compute_eligible_mask([boost.where], market), boost.by) for boost in boosts]
        self.item_filter: ItemFilter | None = self._build_item_filter(previous.item_filter if previous else None)
        self._trending: dict[int, tuple[PopularityRanking, PopularityRanking]] = {}  # by id: unfiltered and filtered
        self._exploration_items: dict[tuple[float, int], ExplorationItems] = {}  # the latest sample, by its version

    @property
    def is_stale(self) -> bool:
        return self._catalogue_version != self._catalogue.topic.version or time.time() > self._expiry_time

    def find_pool(self, query: RecommendationQuery) -> ItemPool | None:
        """Return the items to which `same_as_current` limits `query`, or None if it does not."""
        return self.pools.get_pool(current.item_id) if self.pools and (current := query.current) else None

    def restrict_to_pool(self, pool: ItemPool | None) -> CompiledRules:
        """Return these rules, with eligibility, pins and backfill limited to `pool`."""
        if pool is None:
            return self
        rules = copy(self)
        rules._pool = pool
        rules.pins = list(filter(rules.is_eligible, self.pins))
        return rules

    def build_constraints(
        self, queries: Iterable[RecommendationQuery], excluded_item_ids: Sequence[Collection[str]]
    ) -> ListConstraints | None:
        """Return None if there are no groups and no `same_as_current`."""
        if not self.groups.has_groups and not self.pools:
            return None
        pools = list(map(self.find_pool, queries)) if self.pools else [None] * len(excluded_item_ids)
        excluded_groups = find_excluded_groups(self.groups, excluded_item_ids)
        return ListConstraints(self.groups, self._catalogue.item_ids, self._row_mask, excluded_groups, pools)

    def select_variant(self, item_id: str) -> str:
        """Return the eligible variant to show for `item_id`, one of `iter_backfill_items`."""
        if self._pool or not (group := self.groups.get_group(item_id)):
            return item_id
        row = self._catalogue.rows[item_id]
        is_shown = self._row_mask[row] and not self.groups.merged_mask[row]
        return item_id if is_shown else self._catalogue.item_ids[self._best_rows[group]]

    def is_eligible(self, item_id: str) -> bool:
        """Return whether `item_id` passes the filters and, if there is a catalogue, is in it or in the release."""
        row = self._catalogue.rows.get(item_id, 0)
        if self._pool:
            return self._pool.has_row(row)
        return bool(self.new_item_mask[row] or (self._eligible_mask[row] and self._is_in_release(item_id)))

    def select_eligible_items(self, item_ids: list[str], item_indices: Ints) -> list[str]:
        """Filter `item_ids` by `is_eligible`. It is vectorised for those that have nonzero `item_indices`."""
        if self._pool:
            return list(filter(self.is_eligible, item_ids))
        mask = self._eligible_mask[self.groups.release_rows.catalogue_rows[item_indices]]
        for position in np.flatnonzero(item_indices == 0).tolist():
            mask[position] = self.is_eligible(item_ids[position])
        return list(compress(item_ids, mask.tolist()))

    def apply_boosts(self, item_ids: list[str]) -> list[str]:
        """Reorder `item_ids`, dividing the rank of each item by the factor of every boost that it matches."""
        if not self._boosts:
            return item_ids
        rows = [self._catalogue.rows.get(item_id, 0) for item_id in item_ids]
        ranks = np.arange(1.0, len(item_ids) + 1)
        for mask, factor in self._boosts:
            ranks[mask[rows]] /= factor
        return [item_ids[index] for index in ranks.argsort(kind="stable").tolist()]

    def select_within_caps(self, item_ids: Iterable[str], excluded_item_ids: Collection[str], count: int) -> list[str]:
        """Return the first `count` distinct `item_ids` that are not excluded and do not exceed an `at_most` cap.

        An item that is selected or excluded rules out its siblings.
        """
        get_group = self.groups.get_group if self.groups.has_groups else None
        used_groups = set(map(get_group, excluded_item_ids)) if get_group else set()
        selected: dict[str, None] = {}
        value_counts: Counter[tuple[str, str]] = Counter()
        for item_id in item_ids if count else ():
            if item_id in selected or item_id in excluded_item_ids:
                continue
            if (group := get_group(item_id) if get_group else 0) and group in used_groups:
                continue
            if self.caps:
                list_keys = self._catalogue.list_group_keys
                values = {(name, key) for name in self.caps for key in list_keys(item_id, name, self.market)}
                if any(value_counts[name, value] >= self.caps[name] for name, value in values):
                    continue
                value_counts.update(values)
            used_groups.add(group)
            selected[item_id] = None
            if len(selected) == count:
                break
        return list(selected)

    def get_exploration_items(self) -> ExplorationItems:
        assert self._cold_start is not None
        version = time.monotonic() // EXPLORATION_SAMPLE_SECONDS, self._cold_start.version
        if version not in self._exploration_items:
            self._exploration_items = {version: self._cold_start.sample_exploration_items(self._exploration_mask)}
        return self._exploration_items[version]

    def iter_backfill_items(self, trending: PopularityRanking) -> Iterator[tuple[str, float]]:
        """Yield every eligible item with its score: `trending`, then what was popular in training, then the rest.

        An ineligible variant is included if a sibling can stand in for it; see `select_variant`.
        """
        if self._pool:
            yield from self._pool.iter_backfill_items(trending)
            return
        if id(trending) not in self._trending:
            if len(self._trending) == MAX_CACHED_RANKINGS:
                self._trending.clear()
            self._trending[id(trending)] = trending, [each for each in trending if self._has_eligible_variant(each[0])]
        yield from self._trending[id(trending)][1]
        for start in range(0, len(self._backfill_item_ids), BACKFILL_BATCH_SIZE):
            yield from ((item_id, 0.0) for item_id in self._backfill_item_ids[start:][:BACKFILL_BATCH_SIZE].tolist())

    def _has_eligible_variant(self, item_id: str) -> bool:
        if group := self.groups.get_group(item_id):
            return bool(self._best_rows[group])
        return self.is_eligible(item_id)

    def _build_pools(self, rule_sets: Sequence[Rules], previous: ItemPools | None) -> ItemPools | None:
        names = sorted({normalize_name(name) for rules in rule_sets for name in rules.same_as_current} - {ANY_OF})
        return ItemPools(names, self.market, self._row_mask, self._catalogue, self.groups, previous) if names else None

    @cached_property
    def _row_mask(self) -> Mask:
        """By row, the result of `is_eligible`."""
        return self.new_item_mask | self._eligible_mask & (self.groups.release_rows.item_indices > 0)

    @cached_property
    def _best_rows(self) -> Ints:
        return self.groups.find_best_rows(self._row_mask)

    @cached_property
    def _exploration_mask(self) -> Mask:
        """By row, the eligible new items, with one variant of each group of which the release knows none."""
        if not self.groups.has_groups:
            return self.new_item_mask
        mask = self.new_item_mask & (self.groups.by_row == 0)
        rows = self._best_rows[self._best_rows > 0]
        mask[rows] = ~self.groups.has_known_member(rows)
        return mask

    def _is_in_release(self, item_id: str) -> bool:
        return bool(self._release and self._release.index.get_item_indices([item_id])[0])

    def _build_item_filter(self, previous: ItemFilter | None) -> ItemFilter | None:
        """Return the release's items that are eligible or have an eligible sibling, or None if all do."""
        if self._release is None:
            return None
        rows = self.groups.release_rows.catalogue_rows
        mask = self._eligible_mask[rows]
        if self.groups.has_groups:
            mask |= (self._best_rows > 0)[self.groups.by_row[rows]]
        mask[0] = False
        if mask[1:].all():
            return None
        # Retrievers cache a gathered embedding table for each filter object.
        return previous if previous and np.array_equal(mask, previous.mask) else ItemFilter(mask)

    @cached_property
    def _backfill_item_ids(self) -> np.ndarray:
        rows = self._catalogue.get_described_rows()
        described = np.array(self._catalogue.item_ids, object)[rows[self._eligible_mask[rows]]]
        if not (release := self._release):
            return described
        known = self.item_filter.item_indices if self.item_filter else np.arange(1, len(release.item_ids))
        popular = np.array([each for each, _ in release.popular_items if self._has_eligible_variant(each)], object)
        by_session_count = known[(-release.session_counts[known]).argsort(kind="stable")]
        return np.concatenate([popular, release.item_ids.ids[by_session_count], described])
