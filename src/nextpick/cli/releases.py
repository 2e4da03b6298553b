"""`nextpick releases`: inspect and change the rollout."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING

import click
import msgspec

from nextpick.cli.options import require_extras, with_settings
from nextpick.config.feeds import DEFAULT_FEED
from nextpick.config.settings import Settings
from nextpick.errors import UsageError
from nextpick.utils.progress import print_table

if TYPE_CHECKING:
    from nextpick.releases.rollouts import RolloutLog, RolloutState

OFFLINE_METRICS = "recall@20", "mrr@20", "rmse", "validation_ndcg", "validation_rmse"
LISTED_METRICS = *OFFLINE_METRICS, "online_hit_rate", "published_hit_rate", "shadow_hit_rate"

feed_option = click.option("--feed", default=DEFAULT_FEED, show_default=True)
release_argument = click.argument("release_id", metavar="ID")


@click.group()
def releases() -> None:
    """List releases, and choose which of them serve traffic."""


@releases.command("list")
@feed_option
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
@with_settings("store")
def list_releases(settings: Settings, feed: str, as_json: bool) -> None:
    """Show each release's state, metrics and reason, oldest first."""
    statuses = _open_rollout_log(settings, feed).read_state().releases.items()
    if as_json:
        click.echo(json.dumps([{"id": name, "feed": feed, **msgspec.to_builtins(status)} for name, status in statuses]))
    elif statuses:
        metric_names = [key for key in LISTED_METRICS if any(key in status.metrics for _, status in statuses)]
        rows = [
            {"id": release_id, "state": status.state}
            | {key: status.metrics.get(key, "") for key in metric_names}
            | {"reason": status.reason}
            for release_id, status in statuses
        ]
        print_table(rows)
    else:
        click.echo(f"No releases of {feed} in {settings.store} yet. Create one with `nextpick train`.")


@releases.command("promote")
@release_argument
@with_settings("store")
def promote_release(settings: Settings, release_id: str) -> None:
    """Make a release live, and resume the automatic rollouts that a rollback pauses."""
    _update_rollout(settings, release_id, lambda state: state.promote_release(release_id, "promoted by an operator"))


@releases.command("shadow")
@release_argument
@click.option("--stop", is_flag=True, help="Stop running this release as the shadow.")
@with_settings("store")
def set_shadow(settings: Settings, release_id: str, stop: bool) -> None:
    """Score a release on a sample of sessions without publishing its recommendations."""
    _update_rollout(settings, release_id, lambda state: (state.stop_shadow if stop else state.start_shadow)(release_id))


@releases.command("canary")
@release_argument
@click.option("--percent", type=click.IntRange(1, 100), help="Percentage of new sessions.  [default: canary_percent]")
@with_settings("store")
def start_canary(settings: Settings, release_id: str, percent: int | None) -> None:
    """Route a percentage of new sessions to a release. A running trainer rolls it back if it is worse."""
    canary_percent = percent or settings.canary_percent
    _update_rollout(settings, release_id, lambda state: state.start_canary(release_id, canary_percent))


@releases.command("rollback")
@feed_option
@with_settings("store")
def roll_back_release(settings: Settings, feed: str) -> None:
    """Roll back the canary, or else the live release. New releases then wait for a promotion."""
    live_id = _open_rollout_log(settings, feed).update_state(lambda state: state.roll_back()).live
    click.echo(f"Release {live_id} is live. New releases stay stored until one is promoted.")


def _open_rollout_log(settings: Settings, feed: str) -> RolloutLog:
    require_extras("serving")
    from nextpick.releases.rollouts import RolloutLog
    from nextpick.storage.object_store import ObjectStore

    store = ObjectStore(settings.store)
    if feed not in (feeds := dict.fromkeys([*settings.get_served_feeds(), *store.list_directory("feeds")])):
        raise UsageError(f"There is no feed {feed!r}. The settings and the store have: {', '.join(feeds)}.")
    return RolloutLog(store, feed)


def _update_rollout(settings: Settings, release_id: str, update: Callable[[RolloutState], None]) -> None:
    """Apply `update` to the feed that has `release_id`, and print the release's new status."""
    default_log = _open_rollout_log(settings, DEFAULT_FEED)
    from nextpick.releases.artifacts import load_release

    logs = (_open_rollout_log(settings, feed) for feed in default_log.store.list_directory("feeds"))
    rollout_log = next((log for log in logs if release_id in log.read_state().releases), default_log)

    def update_and_verify(state: RolloutState) -> None:
        update(state)
        if state.releases[release_id].state != "stored":
            load_release(rollout_log.store, rollout_log.feed, release_id)  # raises if its files are corrupt

    status = rollout_log.update_state(update_and_verify).releases[release_id]
    click.echo(f"Release {release_id} is {status.state}: {status.reason}")
