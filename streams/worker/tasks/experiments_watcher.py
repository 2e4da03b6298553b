"""Reloads the experiments from the settings file."""

import asyncio
import logging
from collections.abc import Collection
from pathlib import Path

from nextpick.config.experiments import check_experiments
from nextpick.config.settings import parse_experiments
from nextpick.errors import UsageError
from nextpick.experiments.placements import PlacementExperiments
from nextpick.streams.worker.tasks.settings_watcher import POLL_SECONDS, SettingsWatcher

log = logging.getLogger(__name__)


class ExperimentsWatcher:
    def __init__(self, path: Path, experiments: PlacementExperiments, feed_names: Collection[str]) -> None:
        """`feed_names` are the feeds that this worker serves, which a change to the file cannot extend."""
        self._watcher, self._experiments, self._feed_names = SettingsWatcher(path), experiments, feed_names

    async def run(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            self.apply_changes()

    def apply_changes(self) -> None:
        """Poll the file once. An invalid change keeps all experiments as they were."""
        if (content := self._watcher.poll_content()) is None:
            return
        try:
            experiments = parse_experiments(content)
            check_experiments(experiments, self._feed_names)
        except (UsageError, ValueError) as error:
            log.error("Keeping the experiments as they were, since %s is invalid: %s", self._watcher.path, error)
            return
        self._watcher.mark_applied()
        if self._experiments.set_experiments(experiments):
            log.info("The experiments have changed. Running: %s", ", ".join(experiments) or "none")
