"""Detects changes to the settings file, ignoring a file that is only partly saved."""

import logging
from pathlib import Path

log = logging.getLogger(__name__)

POLL_SECONDS = 0.25
# The number of consecutive polls that must read the same content before it is applied. A truncated file can be valid
# TOML, so a file that has lost settings needs more of them.
STABLE_POLL_COUNT, SHORTENED_STABLE_POLL_COUNT = 2, 12


class SettingsWatcher:
    """Tracks the settings file at `path`. Call `poll_content` every `POLL_SECONDS`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._content: bytes | None = None
        self._stable_poll_count = 0
        self._is_handled = True
        self._applied_line_count = count_setting_lines(self._read_file())

    def poll_content(self) -> bytes | None:
        """Return the content once after each change, when it is stable. An unreadable file is not a change."""
        if (content := self._read_file()) != self._content:
            self._content, self._stable_poll_count, self._is_handled = content, 0, False
        if self._is_handled:
            return None
        self._stable_poll_count += 1
        is_shortened = count_setting_lines(content) < self._applied_line_count
        if self._stable_poll_count < (SHORTENED_STABLE_POLL_COUNT if is_shortened else STABLE_POLL_COUNT):
            return None
        self._is_handled = True
        if content is None:
            log.error("Keeping the settings as they were, since %s is missing or unreadable.", self.path)
        return content

    def mark_applied(self) -> None:
        """Record that the content that `poll_content` has just returned is in effect."""
        self._applied_line_count = count_setting_lines(self._content)

    def _read_file(self) -> bytes | None:
        try:
            return self.path.read_bytes()
        except OSError:
            return None


def count_setting_lines(content: bytes | None) -> int:
    """Count the lines that are neither blank nor a comment."""
    lines = (content or b"").decode("utf-8-sig", errors="replace").splitlines()
    return sum(1 for line in lines if line.partition("#")[0].strip())
