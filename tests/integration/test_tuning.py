"""`nextpick tune`."""

import signal
import tomllib
from pathlib import Path

import pytest
from click.testing import CliRunner

from nextpick.cli.main import nextpick
from nextpick.config.feeds import Feed
from nextpick.config.settings import load_settings
from nextpick.errors import NextpickError
from nextpick.evaluation.splits import split_events
from nextpick.models.collaborative.popular import Popular
from nextpick.storage.object_store import ObjectStore
from nextpick.training.params import validate_feeds
from nextpick.tuning.search import split_for_tuning
from nextpick.tuning.search_space import FeedSearchSpace
from tests.support.event_history import write_event_file
from tests.support.plugins import enter_plugin_directory
from tests.support.stored_users import load_live_release
from tests.support.synthetic_events import START_TIME, generate_ring_events, generate_taste_events

PLUGIN = "tuned:Trending"
PLUGIN_SOURCE = """
from nextpick.models.collaborative.popular import Popular, PopularConfig
from nextpick.models.hyperparameters import Range, SearchSpace

class TrendingConfig(PopularConfig, frozen=True):
    half_life: float = 1000
    search_space = SearchSpace(half_life=Range(5, 50, log=True))

class Trending(Popular):
    config = TrendingConfig()
"""


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    """Its log has old items that are popular overall, and then new ones, which only a short half-life finds."""
    monkeypatch.setattr(signal, "signal", lambda *arguments: None)  # The commands would replace pytest's handlers.
    rows = (
        {
            "session_id": index // 2,
            "item_id": index % 3 if index < 600 else 3 + index % 3,
            "timestamp": START_TIME + index,
        }
        for index in range(1000)
    )
    write_event_file(tmp_path / "events.csv", rows)
    (tmp_path / "tuned.py").write_text(PLUGIN_SOURCE)
    with enter_plugin_directory(tmp_path):
        yield tmp_path


@pytest.fixture
def trials(monkeypatch):
    """The half-life of each trial. A test can set `errors`, by trial number."""

    class Trials(list):
        errors = None

    trials, fit = Trials(), Popular.fit

    def record_fit(model, *arguments):
        trials.append(model.config.half_life)
        if error := (trials.errors or {}).get(len(trials)):
            raise error
        return fit(model, *arguments)

    monkeypatch.setattr(Popular, "fit", record_fit)
    return trials


def run_command(*arguments):
    return CliRunner().invoke(nextpick, [*arguments, "--events", "events.csv"], catch_exceptions=False)


def run_tune(name, trial_count=3):
    return run_command("tune", "--models", name, "--trials", str(trial_count), "--k", "2")


@pytest.mark.parametrize(
    ("settings_text", "name", "feed_name"),
    [
        ("", "popular", "popular"),
        ("", PLUGIN, "tuned--Trending"),
        (f'[feeds.mine]\nmodels = ["{PLUGIN}"]\n', "mine", "mine"),
    ],
)
def test_pasted_lines_train_a_release_with_the_printed_params(settings_text, name, feed_name):
    Path("nextpick.toml").write_text(settings_text)
    lines = run_tune(name, 1).stdout
    Path("nextpick.toml").write_text(settings_text + lines)
    run_command("train", "--models", name)
    manifest = load_live_release(ObjectStore(load_settings().store), feed_name).manifest
    assert manifest.params == tomllib.loads(lines)["feeds"][feed_name]["params"] != {}


def test_search_finds_params_that_beat_the_defaults():
    params = tomllib.loads(run_tune(PLUGIN, 2).stdout)["feeds"]["tuned--Trending"]["params"]
    assert 5 <= params[PLUGIN]["half_life"] < 1000


def test_first_trials_have_the_defaults_and_the_configured_params(trials):
    Path("nextpick.toml").write_text("[feeds.popular.params.popular]\nhalf_life = 12.345")
    trials.errors = {2: KeyboardInterrupt()}
    run_tune("popular")
    assert trials == [Popular.config.half_life, 12.345]


def test_failed_trial_does_not_end_the_search(trials):
    trials.errors = {1: FloatingPointError("diverged"), 2: MemoryError()}
    assert run_tune(PLUGIN).stdout.startswith("# Trial 3:")


def test_search_with_no_successful_trial_fails(trials):
    trials.errors = {1: FloatingPointError("diverged")}
    with pytest.raises(NextpickError, match="No trial of popular"):
        run_tune("popular", 1)


def test_interrupt_prints_the_best_so_far(trials):
    trials.errors = {2: KeyboardInterrupt()}
    params = tomllib.loads(run_tune("popular").stdout)["feeds"]["popular"]["params"]
    assert (len(trials), params) == (2, {"popular": {"half_life": Popular.config.half_life}})


def test_no_progress_bar_is_drawn_without_a_terminal():
    assert not set(run_tune("popular", 1).stderr) & {"\x1b", "━"}


@pytest.mark.parametrize("task", ["next", "last", "topn"])
def test_search_never_sees_the_test_events_of_evaluate(task):
    events = generate_ring_events(1, has_timestamps=True) if task == "next" else generate_taste_events()
    keys = "item_id", "timestamp"
    test_events = set(split_events(task, events, None, 1800).test.filter("is_target").select(keys).rows())
    train, validation = split_for_tuning(task, events, 1800)
    assert validation.height
    assert test_events.isdisjoint([*train.select(keys).rows(), *validation.select(keys).rows()])


def test_shared_field_replaces_the_configured_value_of_another_joint_model():
    space = FeedSearchSpace(Feed(("gru", "carnn"), params={"carnn": {"input_dropout": 0.9, "max_epochs": 2}}))
    validate_feeds({"next": (feed := space.apply_values(space.default_values))})
    assert feed.params["carnn"]["max_epochs"] == 2
    assert "input_dropout" not in feed.params["gru"]
