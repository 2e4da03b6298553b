"""`nextpick forget`: erases users or anonymous sessions, and fails unless it verifies all that it reports as erased."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import click

from nextpick.cli.options import KAFKA_SETTINGS, require_extras, with_settings
from nextpick.config.settings import Settings
from nextpick.errors import NextpickError, UsageError

if TYPE_CHECKING:
    from nextpick.storage.erasures import IdType
    from nextpick.storage.history import History
    from nextpick.storage.history_deletion import ErasureResult

# Several poll intervals of a worker, so that a `send` that follows this command finds the erasure applied.
PROPAGATION_SECONDS = 1.5
MAX_LISTED_IDS = 20


@dataclass
class _KafkaErasureResult:
    matched_user_ids: set[str] = field(default_factory=set)
    friend_list_count: int = 0
    errors: list[str] = field(default_factory=list)


@click.command()
@click.argument("ids", metavar="USER_ID...", nargs=-1, required=True)
@click.option("--session", "by_session", is_flag=True, help="The ids are those of anonymous sessions.")
@with_settings(*KAFKA_SETTINGS, "store")
def forget(settings: Settings, ids: tuple[str, ...], by_session: bool) -> None:
    """Erase users and their sessions, and report what is erased now and what is pending."""
    id_type: IdType = "session" if by_session else "user"
    if not all(ids):
        raise UsageError(f"A {id_type} id is empty.")
    require_extras("serving")
    from nextpick.releases.artifacts import find_release_users
    from nextpick.storage.history import History
    from nextpick.storage.history_deletion import erase_ids
    from nextpick.storage.object_store import ObjectStore, StoreError

    if not (store := ObjectStore(settings.store)).exists():  # no worker would read an erasure from a new store
        raise NextpickError(
            f"There is no store at {settings.store}, so nothing was erased. Name the workers' store with --store. "
            "If that is theirs, and nothing has been trained or imported yet, create the directory."
        )
    history, requested_ids = History(store), set(ids)
    kafka_result = asyncio.run(_erase_from_kafka(history, set() if by_session else requested_ids, settings))
    try:
        history.refresh()
        matched_ids, unknown_ids, errors = _classify_ids(
            history,
            requested_ids,
            id_type,
            find_other_users=lambda user_ids: kafka_result.matched_user_ids | find_release_users(store, user_ids),
        )
        # An unknown id may still occur in files, in workers, or in events that have not been copied.
        if unknown_ids:
            history.erasures.add_erasure(*_split_by_type(unknown_ids, id_type), matched=False)
        result = erase_ids(history, *_split_by_type(matched_ids, id_type))
        store.update_change_token()
        propagation_deadline = time.monotonic() + PROPAGATION_SECONDS
        errors += _verify_erasure(history, matched_ids, id_type)
    except StoreError as error:
        raise StoreError(f"The erasure is incomplete. Fix the cause and run this command again. {error}") from error
    time.sleep(max(0, propagation_deadline - time.monotonic()))
    if errors := [*errors, *kafka_result.errors]:
        summary = f"The erasure is incomplete. Removed {result.event_count} events from the history, but:"
        raise NextpickError("\n  - ".join([summary, *errors]))
    _print_report(settings, id_type, result, kafka_result.friend_list_count)
    if history.state.unreadable_count:
        click.echo(
            f"  - {history.state.unreadable_count} records of the events topic that these settings cannot decode"
        )


async def _erase_from_kafka(history: History, user_ids: set[str], settings: Settings) -> _KafkaErasureResult:
    """Copy new records to `history` and remove `user_ids` from the users topic. A failure does not stop the erasure."""
    from aiokafka.errors import KafkaError

    from nextpick.streams.ingest.history_update import update_history
    from nextpick.streams.ingest.metadata_topics import delete_user_records
    from nextpick.streams.kafka.connections import BrokerUnavailableError

    result = _KafkaErasureResult()
    try:
        # Without the newest events, a session with a recent login would not be linked to its user.
        await update_history(history, settings, reread_ignored=False)
    except BrokerUnavailableError as error:
        return _KafkaErasureResult(
            errors=[f"Kafka's topics were not searched or cleared. Run this command again. {error}"]
        )
    except (NextpickError, KafkaError) as error:
        result.errors.append(f"The newest events were not searched. Run this command again. {error}")
    try:
        if user_ids:
            result.matched_user_ids, result.friend_list_count = await delete_user_records(user_ids, settings)
    except (NextpickError, KafkaError) as error:
        result.errors.append(f"The users topic was not cleared. Run this command again. {error}")
    return result


def _classify_ids(
    history: History, requested_ids: set[str], id_type: IdType, find_other_users: Callable[[set[str]], set[str]]
) -> tuple[set[str], set[str], list[str]]:
    """Return the `requested_ids` that match data, those that match nothing, and an error for each type of mismatch.

    An id that matches only as the other `id_type` is in neither set, so no erasure is recorded for it.
    `find_other_users` returns those of its user ids that have data outside `history`.
    """
    from nextpick.storage.history_deletion import find_identities

    identities = find_identities(history, requested_ids)
    user_ids = requested_ids & {user_id for user_id, _ in identities}
    session_ids = requested_ids & {session_id for _, session_id in identities}
    matched_ids, other_type_ids = (user_ids, session_ids) if id_type == "user" else (session_ids, user_ids)
    matched_ids |= {identifier for identifier in requested_ids if history.erasures.has_matched(identifier, id_type)}
    if id_type == "user" and (unmatched_ids := requested_ids - matched_ids):
        matched_ids |= find_other_users(unmatched_ids)
    errors = []
    if mistyped_ids := other_type_ids - matched_ids:
        advice = "session ids. Pass them with" if id_type == "user" else "user ids. Pass them without"
        errors.append(f"Nothing was erased for {_format_ids(mistyped_ids)}, which are {advice} --session.")
    if unknown_ids := requested_ids - matched_ids - mistyped_ids:
        errors.append(
            f"No {id_type} matches {_format_ids(unknown_ids)}. Check the ids, --store and --prefix. The erasure is "
            "recorded regardless, and applies to any earlier events under these ids in workers and files."
        )
    return matched_ids, unknown_ids, errors


def _verify_erasure(history: History, erased_ids: set[str], id_type: IdType) -> list[str]:
    """Return an error for each reason why `history` still has events under `erased_ids`."""
    from nextpick.storage.history_deletion import find_identities

    remaining_ids, logged_in_user_ids = set(), set()
    for user_id, session_id in find_identities(history, erased_ids):
        if (identifier := user_id if id_type == "user" else session_id) is None or identifier not in erased_ids:
            continue
        if id_type == "session" and user_id:
            logged_in_user_ids.add(user_id)
        else:
            remaining_ids.add(identifier)
    errors = []
    if logged_in_user_ids:
        errors.append(
            f"These sessions also have events of the users {_format_ids(logged_in_user_ids)}, which were kept. "
            "To erase them, run forget with those user ids."
        )
    if remaining_ids:
        errors.append(
            f"The history has events of {_format_ids(remaining_ids)} that are newer than the erasure. "
            "Check this machine's clock and run this command again."
        )
    return errors


def _split_by_type(ids: set[str], id_type: IdType) -> tuple[set[str], set[str]]:
    """Return `ids` as a pair of user ids and session ids, one of which is empty."""
    return (ids, set()) if id_type == "user" else (set(), ids)


def _format_ids(ids: set[str]) -> str:
    listed = ", ".join(map(repr, sorted(ids)[:MAX_LISTED_IDS]))
    return listed if len(ids) <= MAX_LISTED_IDS else f"{listed} and {len(ids) - MAX_LISTED_IDS} more"


def _print_report(settings: Settings, id_type: IdType, result: ErasureResult, friend_list_count: int) -> None:
    from nextpick.streams.kafka.topics import Topics

    topics, (event_count, session_count, impression_count) = Topics.from_settings(settings), result
    erased = [f"{event_count} events of {session_count} sessions, from the history in {settings.store}"]
    if id_type == "user":
        erased = [
            f"{event_count} events of theirs and of {session_count} linked sessions, "
            f"from the history in {settings.store}",
            f"their records in {topics.users}, and their ids in {friend_list_count} friend lists",
        ]
    erased.append(f"{impression_count} impressions, from that history")
    pending = [
        "their sessions, profiles and withheld items in each worker, as soon as it reads that store: "
        "a running worker polls it",
        "their bytes in each state_directory, after a worker on that host has scanned its partitions; "
        "delete that directory on a host with no worker",
        f"earlier records of {topics.sessions}, {topics.withheld} and {topics.users}, when Kafka compacts them, "
        "in about eight days",
        "their impressions in a worker's spool, as soon as Kafka accepts them; they never reach the history",
        "their rows in stored releases, which workers no longer look up, at the next `nextpick train`",
        "their influence on the models, at each feed's next training from scratch "
        f"(scratch_every, {settings.scratch_every / 86400:g} days)",
    ]
    retained = [
        f"{topics.events}, {topics.impressions}, {topics.forwarded}, {topics.dead_letters} and the recommendations, "
        "until Kafka's retention ends; their events and impressions there are never applied or copied again",
        "your own log files, backups, and whatever has consumed those topics",
    ]
    for heading, lines in ("Gone", erased), ("Goes later", pending), ("Out of reach", retained):
        click.echo("\n  - ".join([f"{heading}:", *lines]))
