"""The compiled rules of one pipeline, for each market and for each recent request's own rules."""

import msgspec

from nextpick.config.rules import Rules
from nextpick.serving.catalogue.cold_start import ColdStartItems
from nextpick.serving.catalogue.item_groups import ItemGroups
from nextpick.serving.catalogue.release_catalogue import ReleaseCatalogue
from nextpick.serving.loaded_release import LoadedRelease
from nextpick.serving.reranking.compiled_rules import CompiledRules

MAX_FEED_ENTRIES = 64  # one for each market
MAX_REQUEST_ENTRIES, MAX_MARKET_REQUEST_ENTRIES = 8, 32  # for requests' own rules: without markets, and with them


class RulesCache:
    def __init__(
        self,
        feed_rules: Rules,
        catalogue: ReleaseCatalogue,
        release: LoadedRelease | None,
        cold_start: ColdStartItems | None,
        groups: ItemGroups,
    ) -> None:
        self._feed_rules, self._catalogue, self._release = feed_rules, catalogue, release
        self._cold_start, self._groups = cold_start, groups
        # Both are by market and the request's rules, least recently used first. Requests cannot evict the feed's.
        self._feed_entries: dict[tuple[str | None, bytes], CompiledRules] = {}
        self._request_entries: dict[tuple[str | None, bytes], CompiledRules] = {}

    def compile_rules(self, request_rules: Rules | None, market: str | None) -> CompiledRules:
        """A `market` that no item overrides shares the entry of no market, so an invented one costs nothing."""
        market = market if market and self._catalogue.has_market(market) else None
        key = market, msgspec.json.encode(request_rules) if request_rules else b""
        entries = self._request_entries if request_rules else self._feed_entries
        compiled = entries.pop(key, None)
        if not compiled or compiled.is_stale:
            self._groups.sync_with_catalogue()
            if self._cold_start:
                self._cold_start.sync_with_catalogue()
            rule_sets = [self._feed_rules, request_rules] if request_rules else [self._feed_rules]
            compiled = CompiledRules(
                rule_sets, market, self._catalogue, self._release, self._cold_start, self._groups, compiled
            )
            max_request_count = MAX_MARKET_REQUEST_ENTRIES if self._catalogue.has_markets else MAX_REQUEST_ENTRIES
            if len(entries) >= (max_request_count if request_rules else MAX_FEED_ENTRIES):
                del entries[next(iter(entries))]
        entries[key] = compiled
        return compiled
