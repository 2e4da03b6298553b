"""Resolves requests against their sessions, and answers them. Unlike an event, a request changes no session."""

import secrets
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec

from nextpick.records.events import DEFAULT_EVENT_TYPE
from nextpick.records.markets import normalize_market, read_market
from nextpick.records.placeholders import normalize_item_id
from nextpick.serving.batches import HiddenStateSnapshot, RecommendationQuery
from nextpick.serving.candidate_ranking import rank_candidates
from nextpick.serving.explanations import explain_response
from nextpick.serving.home_page import fill_empty_session
from nextpick.serving.paging import PageCache, Pager, compute_pages
from nextpick.serving.pipeline import RecommendationPipeline
from nextpick.serving.requests import RankRequest, RecommendationRequest, RecommendationResponse, normalize_id
from nextpick.sessions.archive import encode_archive
from nextpick.sessions.session import Interaction, Session
from nextpick.sessions.sessionizer import is_other_account


class SessionSnapshot(msgspec.Struct, frozen=True, gc=False):
    """A session or profile as its owner holds it. Workers exchange it, so `field(name=...)` is a wire key."""

    interactions: Sequence[Interaction] = msgspec.field(default=(), name="clicks")
    length: int = 0
    user_id: str | None = None
    canary_assignments: dict[str, int] = msgspec.field(default_factory=dict, name="trials")  # by feed
    hidden_state: HiddenStateSnapshot | None = msgspec.field(default=None, name="snapshot")  # of the default feed
    archive: bytes = b""


EMPTY_SESSION = SessionSnapshot()


class ResolvedRequest(NamedTuple):
    request: RecommendationRequest
    query: RecommendationQuery
    session_length: int
    canary_assignment: int


def resolve_request(
    request: RecommendationRequest,
    session_timeout: float,
    session: SessionSnapshot = EMPTY_SESSION,
    profile: SessionSnapshot | None = None,
    is_based_on_user: bool = False,
) -> ResolvedRequest:
    """Build the query for `request`, adding its basket and its item in view to `session` as their events would be."""
    user_id, item_id = normalize_id(request.user_id), normalize_item_id(request.item_id)
    if is_other_account(session.user_id, user_id):
        session = EMPTY_SESSION
    basket, viewed = list(filter(None, map(normalize_item_id, request.items))), None
    cart = [*basket, item_id] if item_id else basket.copy()
    if _has_arrived(request, session.interactions):
        viewed = next((each for each in reversed(session.interactions) if each.item_id == item_id), None)
    elif item_id:
        basket.append(item_id)
    interactions, dropped = _append_items(session.interactions, basket, session_timeout)
    archives = [profile.archive if profile else b"", session.archive, encode_archive(dropped)]
    session_market = read_market(session.interactions[-1].context) if session.interactions else None
    query = RecommendationQuery(
        interactions,
        user_id if user_id or is_based_on_user else session.user_id,  # the session's user counts, as in the stream
        profile.interactions if profile else (),
        viewed,
        snapshot=None if dropped else session.hidden_state,
        basket=basket,
        cart=cart,
        market=normalize_market(request.market) or session_market,
        excluded_item_ids=set(filter(None, map(normalize_item_id, request.exclude_items))),
        archives=list(filter(None, archives)),
    )
    canary_assignment = (profile if profile and is_based_on_user else session).canary_assignments.get(request.feed, 0)
    return ResolvedRequest(request, query, session.length + len(basket), canary_assignment)


def answer_requests(
    pipeline: RecommendationPipeline, batch: Sequence[ResolvedRequest], count: int, page_cache: PageCache | None = None
) -> list[RecommendationResponse]:
    """Answer requests that all have the same type, feed and rules. An `offset` requires `page_cache`."""
    requests, queries = [each.request for each in batch], [fill_empty_session(pipeline, each.query) for each in batch]
    if candidates := [request.list_candidate_ids() for request in requests if isinstance(request, RankRequest)]:
        pages = rank_candidates(pipeline, queries, candidates, requests[0].rules)
    elif page_cache is None:
        pages = compute_pages(pipeline, queries, count, requests[0].rules)
    else:
        pages = Pager(pipeline, page_cache, count).read_pages(requests, queries)
    responses, now = [], datetime.now(UTC)
    for resolved, query, (items, scores, model) in zip(batch, queries, pages, strict=True):
        request = resolved.request
        response = build_response(request, resolved.session_length, items, scores, model, pipeline.release_id, now)
        if request.explain:
            explain_response(pipeline, request, query, response)
        responses.append(response)
    return responses


def needs_profile(based_on: str | None, query: RecommendationQuery) -> bool:
    """Return whether a feed that is `based_on` this input reads the profile of the user of `query`."""
    return bool(query.user_id) and (based_on == "user" or (based_on == "session" and not query.session))


def build_response(
    request: RecommendationRequest,
    session_length: int,
    items: list[str],
    scores: list[float],
    model: str,
    release_id: str | None,
    timestamp: datetime,
) -> RecommendationResponse:
    """Return a response with a new id, which events send back as `recommendation_id`."""
    return RecommendationResponse(
        id=secrets.token_hex(8),
        session_id=normalize_id(request.session_id),
        user_id=normalize_id(request.user_id),
        event_id=normalize_id(request.event_id),
        feed=request.feed,
        session_length=session_length,
        items=items,
        scores=scores,
        model=model,
        release=release_id,
        timestamp=timestamp,
    )


def _has_arrived(request: RecommendationRequest, interactions: Sequence[Interaction]) -> bool:
    """Return whether the request's item in view is already in its session or at the end of its basket."""
    item_id = normalize_item_id(request.item_id)
    if event_id := normalize_id(request.event_id):
        return any(each.event_id == event_id and item_id in (None, each.item_id) for each in interactions)
    last_items = [str(item) for item in request.items[-1:]] or [each.item_id for each in interactions[-1:]]
    return last_items == [item_id]


def _append_items(
    interactions: Sequence[Interaction], item_ids: list[str], timeout: float
) -> tuple[Sequence[Interaction], list[Interaction]]:
    """Return the session of `interactions` and then `item_ids`, and the interactions for which it has no capacity."""
    if not item_ids:
        return interactions, []
    timestamp = time.time()
    if interactions and not 0 <= timestamp - interactions[-1].timestamp <= timeout:
        timestamp = interactions[-1].timestamp  # the producer's clock differs from this one
    session = Session()
    dropped: list[Interaction] = []
    for interaction in *interactions, *(Interaction(item_id, DEFAULT_EVENT_TYPE, timestamp) for item_id in item_ids):
        dropped += session.add_interaction(interaction) or ()
    return session.get_interactions(), dropped
