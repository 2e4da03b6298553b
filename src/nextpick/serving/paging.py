"""Paging. The pages of an unchanged session are slices of one stored list, which grows as they are requested.

Recomputing each page would repeat and skip items, because exploration is random, approximate search and boosts
depend on the length of a list, and trending items and the online ranker follow other visitors' traffic.
"""

import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import NamedTuple
from zlib import crc32

import msgspec
from msgspec.structs import replace

from nextpick.config.rules import Rules
from nextpick.serving.batches import RecommendationQuery
from nextpick.serving.pipeline import RecommendationPipeline
from nextpick.serving.requests import RecommendationRequest, normalize_id
from nextpick.serving.serialization import serialize_lists

MAX_CACHED_ITEMS = 1_000_000  # over all lists; about 60 MB
MIN_LIST_WEIGHT = 20  # a shorter list counts as this many items, for its fixed overhead
MAX_LIST_AGE_SECONDS = 1800  # so that a caller who never requests a first page still gets new lists
MAX_FIRST_PAGE_AGE_SECONDS = 60  # A request for the first page of an older list starts a new one.


class Page(NamedTuple):
    items: list[str]
    scores: list[float]
    model: str


class PagedList(msgspec.Struct, gc=False):
    """Workers exchange it. Its times are epoch seconds."""

    items: list[str]
    scores: list[float]
    model: str
    session_id: str | None
    user_id: str | None
    version: str  # of the pipeline that computed the first page
    creation_time: float
    first_page_time: float  # when its first page was last served
    access_time: float
    is_paged: bool = False  # whether a request with an `offset` has read it


class PageCache:
    """Lists by the digest from `compute_list_key`, least recently used first."""

    def __init__(self) -> None:
        self._lists: OrderedDict[bytes, tuple[PagedList, int]] = OrderedDict()  # each with its weight
        self._total_weight = 0

    def __len__(self) -> int:
        return len(self._lists)

    def get_list(self, key: bytes) -> PagedList | None:
        entry = self._lists.get(key)
        return entry[0] if entry and time.time() - entry[0].creation_time < MAX_LIST_AGE_SECONDS else None

    def put_list(self, key: bytes, paged: PagedList) -> None:
        self._delete_list(key)
        paged.access_time, weight = time.time(), max(MIN_LIST_WEIGHT, len(paged.items))
        self._lists[key] = paged, weight
        self._total_weight += weight
        while self._total_weight > MAX_CACHED_ITEMS:
            self._delete_list(next(iter(self._lists)))

    def merge_list(self, key: bytes, paged: PagedList) -> None:
        """Store another worker's list if it served the first page more recently, or has served more pages since."""
        local = self.get_list(key)
        if not local or (paged.first_page_time, paged.access_time) > (local.first_page_time, local.access_time):
            self.put_list(key, paged)

    def delete_idle_lists(self) -> None:
        min_access_time = time.time() - MAX_LIST_AGE_SECONDS
        while self._lists and self._lists[key := next(iter(self._lists))][0].access_time < min_access_time:
            self._delete_list(key)

    def delete_erased_lists(self, get_cutoff: Callable[[str | None, str | None], float]) -> None:
        """Delete the lists of erased users and sessions. `get_cutoff` takes a user id and a session id."""
        for key, (paged, _) in list(self._lists.items()):
            if (paged.user_id or paged.session_id) and get_cutoff(paged.user_id, paged.session_id) > 0:
                self._delete_list(key)

    def _delete_list(self, key: bytes) -> None:
        if entry := self._lists.pop(key, None):
            self._total_weight -= entry[1]


def compute_list_key(request: RecommendationRequest, query: RecommendationQuery) -> bytes:
    """Return a digest of what the pages of one list have in common. It is the same on every worker.

    It omits timestamps, so it does not change when the event of the request's item in view arrives.
    """
    fields = (
        request.feed,
        request.placement,
        request.rules,
        normalize_id(request.session_id),
        query.user_id,
        query.market,
        [(each.item_id, each.event_type, each.rating) for each in query.session],
        query.current and query.current.item_id,
        query.cart,
        len(query.profile),
        query.profile[-1:],
        sorted(query.withheld_item_ids),
        sorted(query.excluded_item_ids),
    )
    return blake2b(msgspec.msgpack.encode(fields, order="deterministic"), digest_size=16).digest()


class Pager:
    """Serves pages from one pipeline. The requests of a call all have the same rules and the same `count`."""

    def __init__(self, pipeline: RecommendationPipeline, cache: PageCache, count: int) -> None:
        self._pipeline, self._cache, self._count = pipeline, cache, count
        self._version = (
            f"{pipeline.release_id}:{crc32(msgspec.json.encode(pipeline.rules))}:{pipeline.catalogue.topic.version}"
        )

    def read_pages(
        self, requests: Sequence[RecommendationRequest], queries: Sequence[RecommendationQuery]
    ) -> list[Page]:
        """Return the page of each request."""
        requests, queries = zip(*map(self._convert_exclusions_to_offset, requests, queries, strict=True), strict=True)
        keys = list(map(compute_list_key, requests, queries, strict=True))
        stored = [self._find_list(request, key) for request, key in zip(requests, keys, strict=True)]
        new_queries = [query for query, paged in zip(queries, stored, strict=True) if not paged]
        first_pages, pages = iter(compute_pages(self._pipeline, new_queries, self._count, requests[0].rules)), []
        for request, query, key, stored_list in zip(requests, queries, keys, stored, strict=True):
            paged = stored_list or self._create_list(next(first_pages), request, query)
            start = request.offset or 0
            if stored_list or start:
                self._update_list(paged, request, query, start)
            if not start:
                paged.first_page_time = time.time()
            paged.is_paged |= request.offset is not None
            self._cache.put_list(key, paged)
            page_range = slice(start, start + self._count)
            pages.append(Page(paged.items[page_range], paged.scores[page_range], paged.model))
        return pages

    def _convert_exclusions_to_offset(
        self, request: RecommendationRequest, query: RecommendationQuery
    ) -> tuple[RecommendationRequest, RecommendationQuery]:
        """If `exclude_items` are the first items of a stored list, return the request for the page after them."""
        if excluded_count := len(query.excluded_item_ids):
            unfiltered = replace(query, excluded_item_ids=())
            paged = self._cache.get_list(compute_list_key(request, unfiltered))
            if paged and not request.offset and set(paged.items[:excluded_count]) == set(query.excluded_item_ids):
                return replace(request, offset=excluded_count), unfiltered
        return request, query

    def _find_list(self, request: RecommendationRequest, key: bytes) -> PagedList | None:
        """Return the stored list that `request` continues or repeats, or None if it starts a new one."""
        if not (paged := self._cache.get_list(key)) or request.offset:
            return paged
        is_current = paged.version == self._version and time.time() - paged.creation_time < MAX_FIRST_PAGE_AGE_SECONDS
        return paged if is_current and (paged.is_paged or request.offset == 0) else None

    def _create_list(self, page: Page, request: RecommendationRequest, query: RecommendationQuery) -> PagedList:
        now = time.time()
        return PagedList(*page, normalize_id(request.session_id), query.user_id, self._version, now, now, now)

    def _update_list(
        self, paged: PagedList, request: RecommendationRequest, query: RecommendationQuery, start: int
    ) -> None:
        """Drop the items from `start` that are no longer eligible, and extend `paged` to the end of the page.

        Earlier items stay, because dropping one would shift the offsets of the following pages.
        """
        rules, length = self._pipeline.get_compiled_rules(query, request.rules), start + self._count
        items = paged.items[:start] + list(filter(rules.is_eligible, paged.items[start:]))
        scores = paged.scores[: len(items)]
        if len(items) < length:
            [longer] = compute_pages(self._pipeline, [query], length, request.rules)
            merged = rules.select_within_caps([*items, *longer.items], (), len(items) + length)
            stored_ids = set(items)
            items += [item_id for item_id in merged if item_id not in stored_ids]
            for rank in range(len(scores), len(items)):  # Scores stay at their ranks, and never increase.
                scores.append(min(scores[-1:] + longer.scores[min(rank, len(longer.scores) - 1) :][:1]))
        paged.items, paged.scores = items, scores


def compute_pages(
    pipeline: RecommendationPipeline, queries: Sequence[RecommendationQuery], count: int, rules: Rules | None
) -> list[Page]:
    """Return the first `count` items for each of `queries`. `rules` apply in addition to the feed's."""
    if not queries:
        return []
    ranked = pipeline.recommend_batch(queries, count, rules)
    return list(map(Page, *serialize_lists(ranked), ranked.models, strict=True))
