"""The session rules: timeouts, duplicates, late events, logins, and what a profile takes from a session."""

from collections.abc import Collection, Sequence
from itertools import chain
from math import nan
from operator import attrgetter
from typing import Self

import msgspec

from nextpick.config.event_types import EventTypes
from nextpick.config.settings import Settings
from nextpick.records.events import Event
from nextpick.sessions.archive import decode_archive, extend_archive, select_feedback
from nextpick.sessions.session import Interaction, PackedInteractions, Session

# Only a session's first events count as trending, and each item once, so that no bot can set the trend.
MAX_TRENDING_EVENTS = 100

_get_timestamp = attrgetter("timestamp")


class SessionUpdate(msgspec.Struct, gc=False):
    """An applied event, with an immutable copy of its session as that event left it."""

    event: Event
    interaction: Interaction
    owner: Session  # the mutable session or profile, which holds each feed's state
    session: PackedInteractions
    session_length: int
    user_id: str | None  # of the session
    # If the event only appended to its session, the timestamp of the interaction before it, or NaN for the first.
    appended_after: float | None
    response_id: str  # the `id` of its recommendation records
    feedback: tuple[Interaction, ...] = ()  # see `RecommendationQuery`
    archives: Sequence[bytes] = ()
    counts_as_trending: bool = False
    is_login: bool = False  # the session's earlier interactions were anonymous, and are now the user's
    is_transient: bool = False  # `owner` is not stored, so its cache rows can be freed after this batch
    is_profile_update: bool = False
    is_passive: bool = False  # `interaction` is answered, but is not in `session` or `profile`
    profile: Sequence[Interaction] = ()
    withheld_item_ids: Collection[str] = ()  # what the user has bought or rejected, in any session; the worker sets it


class ProfileUpdate(msgspec.Struct, array_like=True, gc=False):
    """An event on its way to its user's profile, with its session. The field order is a stored format."""

    event: Event
    packed: bytes
    interaction_count: int
    session_length: int
    is_login: bool
    archive: bytes = b""  # of the session, at a login

    @classmethod
    def from_session_update(cls, update: SessionUpdate) -> Self:
        session, archive = update.session, update.archives[0] if update.is_login and update.archives else b""
        return cls(update.event, session.packed, len(session), update.session_length, update.is_login, archive)


def is_other_account(session_user_id: str | None, user_id: str | None) -> bool:
    """Return whether `user_id` is a second account on the session's device, which must inherit nothing."""
    return user_id is not None and session_user_id not in (None, user_id)


class Sessionizer:
    def __init__(
        self,
        session_timeout: float,
        event_types: EventTypes | None = None,
        archives_item_ids: bool = True,
        tracks_carts: bool = True,
    ) -> None:
        """With `archives_item_ids`, the archive of a session or a profile lists every item that it has dropped.

        With `tracks_carts`, the `feedback` of an update has every cart event, even if it cancels nothing.
        """
        self._tracks_carts = tracks_carts
        self._timeout, self._archives_item_ids = float(session_timeout), archives_item_ids
        self._event_types = event_types or EventTypes()
        self._get_meaning = self._event_types.get_meaning

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        feeds = settings.get_served_feeds().values()
        excludes_seen = any(feed.exclude == "seen" for feed in feeds)
        reads_carts = any(feed.based_on == "cart" for feed in feeds)
        return cls(settings.session_timeout, settings.create_event_types(), excludes_seen, reads_carts)

    def apply_event(self, event: Event, session: Session, now: float, response_id: str = "") -> SessionUpdate | None:
        """Add `event` to `session`, unless it is passive. Return None, and change nothing, if it is a duplicate."""
        timestamp, user_id, timeout, item_id = event.timestamp, event.user_id, self._timeout, event.item_id
        interaction = Interaction(item_id, event.event_type, timestamp, event.context, event.event_id, event.rating)
        meaning = self._get_meaning(event.event_type)
        if meaning.polarity == "passive":
            return self._build_passive_update(event, interaction, session, response_id)
        last_timestamp, is_transient = session.last_timestamp, False
        is_repeat = session.interaction_count > 0 and session.has_item(item_id)
        if timestamp - last_timestamp > timeout:
            session.reset()
        elif is_repeat and event.event_id is not None and session.has_event(event.event_id, item_id):
            return None
        elif last_timestamp - timestamp > timeout and session.get_interactions()[0].timestamp - timestamp > timeout:
            if last_timestamp - now <= timeout:
                session, is_transient = Session(), True  # a late event from an earlier visit is answered alone
            else:
                session.reset()  # the session's timestamps lie in the future, so they are the wrong ones
        is_login = False
        if user_id is not None and user_id != session.user_id:
            if is_other_account(session.user_id, user_id):
                session.reset()
            session.user_id, is_login = user_id, True
        length, previous_timestamp = session.length, session.last_timestamp
        counts_as_trending = not length or (length < MAX_TRENDING_EVENTS and not is_repeat)
        feedback = session.feedback
        if feedback is None:
            feedback = session.feedback = self._get_feedback(session) if length else ()
        if (dropped := session.add_interaction(interaction)) is not None:
            self._archive_interactions(session, dropped)
            feedback = self._get_feedback(session)
        if meaning.is_feedback or event.rating is not None:
            is_positive = self._event_types.classify_event(event.event_type, event.rating) == "positive"
            counts_as_trending &= is_positive
            # A like or a cart event only cancels earlier feedback, and a query with no feedback is faster to serve.
            has_effect = feedback or not is_positive or meaning.is_purchase or event.rating is not None
            if (has_effect or (self._tracks_carts and meaning.adds_to_cart)) and dropped is None:
                feedback = session.feedback = (*feedback, interaction)
        return SessionUpdate(
            event,
            interaction,
            session,
            PackedInteractions(session.packed, session.interaction_count),
            length + 1,
            session.user_id,
            previous_timestamp if dropped is None else None,
            response_id,
            feedback,
            (session.archive,) if session.archive else (),
            counts_as_trending,
            is_login,
            is_transient,
        )

    def apply_profile_update(self, update: ProfileUpdate, profile: Session, response_id: str = "") -> SessionUpdate:
        """Add the event of `update` to `profile` or, at a login, its whole session."""
        event, session = update.event, PackedInteractions(update.packed, update.interaction_count)
        interaction = Interaction(
            event.item_id, event.event_type, event.timestamp, event.context, event.event_id, event.rating
        )
        if update.archive:
            inherited = decode_archive(update.archive)
            profile.archive = extend_archive(profile.archive, inherited.feedback, inherited.list_item_ids())
            profile.feedback = None
        if not (is_passive := self._get_meaning(event.event_type).polarity == "passive"):
            for added in session if update.is_login else [interaction]:
                stored = Interaction(added.item_id, added.event_type, added.timestamp, rating=added.rating)
                if (dropped := profile.add_interaction(stored)) is not None:
                    self._archive_interactions(profile, dropped)
                elif profile.feedback is not None:
                    profile.feedback += select_feedback([stored], self._event_types)
        feedback = self._get_feedback(profile)
        # An event that was sent without its `user_id` is in the session only.
        if session_feedback := select_feedback(session, self._event_types):
            feedback = tuple(sorted(feedback + session_feedback, key=_get_timestamp))
        return SessionUpdate(
            event,
            interaction,
            profile,
            session,
            update.session_length,
            event.user_id,
            appended_after=nan,
            response_id=response_id,
            feedback=feedback,
            archives=(profile.archive,) if profile.archive else (),
            is_profile_update=True,
            is_passive=is_passive,
            profile=PackedInteractions(profile.packed, profile.interaction_count),
        )

    def _build_passive_update(
        self, event: Event, interaction: Interaction, session: Session, response_id: str
    ) -> SessionUpdate:
        """Return an update that changes nothing. It has an empty session if `event` would have started a new one."""
        has_expired = event.timestamp - session.last_timestamp > self._timeout
        is_transient = not session.length or has_expired or is_other_account(session.user_id, event.user_id)
        if is_transient:
            session = Session()
        return SessionUpdate(
            event,
            interaction,
            session,
            PackedInteractions(session.packed, session.interaction_count),
            session.length,
            session.user_id,
            session.last_timestamp,
            response_id,
            self._get_feedback(session),
            (session.archive,) if session.archive else (),
            is_transient=is_transient,
            is_passive=True,
        )

    def _get_feedback(self, session: Session) -> tuple[Interaction, ...]:
        if session.feedback is None:
            interactions = chain(decode_archive(session.archive).feedback, session.get_interactions())
            session.feedback = tuple(sorted(select_feedback(interactions, self._event_types), key=_get_timestamp))
        return session.feedback

    def _archive_interactions(self, session: Session, dropped: Sequence[Interaction]) -> None:
        """Archive what `session` has `dropped`, and invalidate its cached feedback."""
        item_ids = [interaction.item_id for interaction in dropped] if self._archives_item_ids else []
        session.archive = extend_archive(session.archive, select_feedback(dropped, self._event_types), item_ids)
        session.feedback = None
