"""The profiles of a worker that serves no feed based on users. They hold only what a user's home page reads.

Their updates have the format of full ones, so adding or removing such a feed needs no migration.
"""

from nextpick.features.user_history import RECENT_ITEM_COUNT
from nextpick.records.events import Event
from nextpick.sessions.session import Interaction, Session, pack_interactions, unpack_interactions
from nextpick.sessions.sessionizer import ProfileUpdate, SessionUpdate

MAX_SHORT_PROFILE_EVENTS = 2 * RECENT_ITEM_COUNT  # One more drops all but the newest RECENT_ITEM_COUNT.


def create_short_update(update: SessionUpdate) -> ProfileUpdate:
    """Return an update with only the event's item, type, time and rating or, at a login, with its whole session."""
    event = update.event
    short_event = Event(event.item_id, event.event_type, event.timestamp, user_id=event.user_id, rating=event.rating)
    has_anonymous_events = update.is_login and update.session_length > 1
    stored = list(map(_create_interaction, update.session)) if has_anonymous_events else [_create_interaction(event)]
    return ProfileUpdate(short_event, pack_interactions(stored), len(stored), update.session_length, update.is_login)


def apply_short_update(update: ProfileUpdate, profile: Session) -> None:
    """Add the interactions of `update` to `profile`. It needs no archive, since withheld items are stored apart."""
    if update.is_login and update.interaction_count > 1:
        for interaction in unpack_interactions(update.packed, update.interaction_count):
            profile.add_interaction(_create_interaction(interaction))
    else:
        profile.add_interaction(_create_interaction(update.event))
    profile.feedback = None
    if profile.interaction_count > MAX_SHORT_PROFILE_EVENTS:
        retained = profile.get_interactions()[-RECENT_ITEM_COUNT:]
        profile.packed, profile.interaction_count = pack_interactions(retained), len(retained)


def _create_interaction(source: Event | Interaction) -> Interaction:
    return Interaction(source.item_id, source.event_type, source.timestamp, None, None, source.rating)
