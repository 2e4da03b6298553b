"""Reloads the feeds' rules from the settings file."""

import asyncio
import logging
from collections.abc import Mapping
from pathlib import Path

from nextpick.config.feeds import DEFAULT_FEED, Feed
from nextpick.config.rules import Rules
from nextpick.config.settings import SETTINGS_PATH, parse_feeds
from nextpick.errors import UsageError
from nextpick.serving.feed_router import FeedRouter
from nextpick.streams.worker.tasks.settings_watcher import POLL_SECONDS, SettingsWatcher, count_setting_lines

log = logging.getLogger(__name__)


async def reload_rules(routers: Mapping[str, FeedRouter]) -> None:
    """Apply each change to the rules in the settings file."""
    watcher = RulesWatcher(SETTINGS_PATH, {name: router.feed.rules for name, router in routers.items()})
    while True:
        await asyncio.sleep(POLL_SECONDS)
        for name, rules in watcher.poll_rule_changes().items():
            routers[name].set_rules(rules)
            log.info("Feed %s has new rules", name)
            if unknown_attributes := routers[name].get_pipeline().catalogue.find_unknown_attributes(rules):
                log.warning("Feed %s has rules on %s, which no item has", name, ", ".join(unknown_attributes))


class RulesWatcher:
    """Tracks the settings file at `path`. Call `poll_rule_changes` every `POLL_SECONDS`."""

    def __init__(self, path: Path, rules_by_feed: dict[str, Rules]) -> None:
        self._path, self._watcher, self._rules_by_feed = path, SettingsWatcher(path), rules_by_feed

    def poll_rule_changes(self) -> dict[str, Rules]:
        """Return the new rules of each feed whose rules have changed."""
        if (content := self._watcher.poll_content()) is None:
            return {}
        if not count_setting_lines(content):
            if any(rules != Rules() for rules in self._rules_by_feed.values()):
                log.error("Keeping the rules as they were, since %s has no settings.", self._path)
            return {}
        try:
            feeds = parse_feeds(content)
        except UsageError as error:
            log.error("Keeping the rules as they were, since %s is invalid: %s", self._path, error)
            return {}
        self._watcher.mark_applied()
        return self._update_rules({DEFAULT_FEED: Feed()} | feeds)

    def _update_rules(self, feeds: dict[str, Feed]) -> dict[str, Rules]:
        changes = {}
        for name, rules in self._rules_by_feed.items():
            if name not in feeds:
                log.warning("Feed %s is missing from %s; it keeps its rules until a restart.", name, self._path)
            elif feeds[name].rules != rules:
                changes[name] = feeds[name].rules
        self._rules_by_feed |= changes
        return changes
