"""Reloading rules from a settings file that may be partly saved."""

import pytest

from nextpick.config.rules import Rules
from nextpick.config.settings import parse_feeds
from nextpick.streams.worker.tasks.rules_watcher import RulesWatcher
from nextpick.streams.worker.tasks.settings_watcher import SHORTENED_STABLE_POLL_COUNT, STABLE_POLL_COUNT

SETTINGS = b"""count = 10
[feeds.next]
rules.pins = ["a"]
[feeds.for_you]
rules.exclude_bought = true
"""


@pytest.fixture
def save_and_poll(tmp_path):
    """Return a function that saves the settings file and returns the rule changes of the next `poll_count` polls."""
    path = tmp_path / "nextpick.toml"
    path.write_bytes(SETTINGS)
    watcher = RulesWatcher(path, {name: feed.rules for name, feed in parse_feeds(SETTINGS).items()})

    def save_and_poll(content, poll_count=2 * SHORTENED_STABLE_POLL_COUNT):
        path.write_bytes(content)
        return [changes for _ in range(poll_count) if (changes := watcher.poll_rule_changes())]

    return save_and_poll


@pytest.mark.parametrize("content", [b"", b"\n", b" \r\n\t", b"# Rules\n\n# [feeds.next]\n", b"\xef\xbb\xbf\n"])
def test_file_without_settings_keeps_rules(save_and_poll, content):
    assert save_and_poll(content) == []


def test_file_truncated_at_any_byte_during_a_save_keeps_rules(save_and_poll):
    for length in range(len(SETTINGS)):
        assert save_and_poll(SETTINGS[:length], SHORTENED_STABLE_POLL_COUNT - 1) == []
        assert save_and_poll(SETTINGS) == []


def test_feed_missing_from_file_keeps_rules(save_and_poll):
    assert save_and_poll(SETTINGS.partition(b"[feeds.for_you]")[0]) == []


def test_edited_rule_is_applied(save_and_poll):
    assert save_and_poll(SETTINGS.replace(b'"a"', b'"b"'), STABLE_POLL_COUNT) == [{"next": Rules(pins=("b",))}]


def test_removed_rule_is_applied_once_the_file_is_stable(save_and_poll):
    assert save_and_poll(SETTINGS.replace(b'rules.pins = ["a"]\n', b"")) == [{"next": Rules()}]
