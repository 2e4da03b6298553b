"""Lets a running trainer follow the `params` in the settings file."""

import logging
from collections.abc import Mapping

from msgspec.structs import replace

from nextpick.config.feeds import Feed
from nextpick.config.settings import SETTINGS_PATH, parse_feeds
from nextpick.errors import UsageError
from nextpick.training.params import validate_feeds

log = logging.getLogger(__name__)


class ParamsWatcher:
    """`feeds` have the params of the file's last valid content. Any other setting takes effect only at a restart."""

    def __init__(self, feeds: Mapping[str, Feed]) -> None:
        self.feeds, self._content = dict(feeds), _read_settings_file()

    def reload_params(self) -> bool:
        """Update `feeds` if the file has changed, and return whether the params of any of them have."""
        if (content := _read_settings_file()) in (None, self._content):
            return False
        self._content = content
        try:
            configured_feeds = parse_feeds(content or b"")
            feeds = {
                name: replace(feed, params=configured_feeds.get(name, Feed()).select_params(feed.models))
                for name, feed in self.feeds.items()
            }
            validate_feeds(feeds)
        except UsageError as error:
            log.error("Keeping the params as they were, since %s is invalid: %s", SETTINGS_PATH, error)
            return False
        has_changed, self.feeds = feeds != self.feeds, feeds
        return has_changed


def _read_settings_file() -> bytes | None:
    try:
        return SETTINGS_PATH.read_bytes()
    except OSError:
        return None
