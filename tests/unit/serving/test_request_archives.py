"""A request's own items do not displace what its session has rejected."""

from nextpick.serving.request_handling import SessionSnapshot, resolve_request
from nextpick.serving.requests import RecommendationRequest
from nextpick.sessions.archive import decode_archive
from nextpick.sessions.session import MAX_SESSION_EVENTS, Interaction


def test_item_in_view_archives_dislike_of_full_session():
    dislike = Interaction("disliked", "dislike", 1.0)
    interactions = [dislike, *[Interaction("viewed", "view", 2.0)] * (MAX_SESSION_EVENTS - 1)]
    query = resolve_request(RecommendationRequest(item_id="new"), 1800, SessionSnapshot(interactions)).query
    assert dislike not in query.session
    assert dislike in decode_archive(query.archives[0]).feedback
