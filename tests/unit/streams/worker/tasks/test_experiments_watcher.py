import pytest

from nextpick.config.settings import parse_experiments
from nextpick.experiments.placements import PlacementExperiments
from nextpick.streams.worker.tasks.experiments_watcher import ExperimentsWatcher
from nextpick.streams.worker.tasks.settings_watcher import SHORTENED_STABLE_POLL_COUNT

SETTINGS = """[experiments.test]
placement = "home"
variants = { control = { percent = 60, external = true }, treatment = { percent = 40, feed = "next" } }
"""


@pytest.fixture
def save_and_assign(tmp_path):
    """Return a function that saves the file, or deletes it for None, and then assigns a user."""
    (path := tmp_path / "nextpick.toml").write_text(SETTINGS)
    experiments = PlacementExperiments(parse_experiments(SETTINGS.encode()))
    watcher = ExperimentsWatcher(path, experiments, ["next"])

    def save_and_assign(text, poll_count=SHORTENED_STABLE_POLL_COUNT):
        path.unlink() if text is None else path.write_text(text)
        for _ in range(poll_count):
            watcher.apply_changes()
        return experiments.assign_variant("home", "u", None)

    return save_and_assign


def test_new_split_is_applied(save_and_assign):
    exposure = save_and_assign(SETTINGS.replace("60", "90").replace("40", "10")).exposure
    assert exposure.split == '{"control":90.0,"treatment":10.0}'


@pytest.mark.parametrize(
    "text",
    [
        SETTINGS.replace("60", "70"),
        SETTINGS.replace('"next"', '"als"') + "[feeds.als]",
        "[",
        None,
        f"count = 5\n{SETTINGS}",
    ],
    ids=["percent sum", "feed that needs a restart", "invalid TOML", "deleted file", "other setting"],
)
def test_invalid_or_unrelated_change_keeps_experiment(save_and_assign, text):
    assert save_and_assign(SETTINGS) == save_and_assign(text)


def test_file_truncated_during_save_keeps_experiment(save_and_assign):
    assert save_and_assign(SETTINGS) == save_and_assign("", SHORTENED_STABLE_POLL_COUNT - 1)


def test_removed_experiment_ends(save_and_assign):
    assert save_and_assign("# [experiments.test]\n") is None
