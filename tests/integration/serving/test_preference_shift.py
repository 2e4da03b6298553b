"""The demo's shop after its preferences shift, served in process by one release with no retraining."""

import numpy as np
import pytest

from nextpick.config.settings import Settings
from nextpick.data.event_files import EventFile
from nextpick.evaluation.cases import ItemTable, build_next_item_cases
from nextpick.evaluation.splits import split_events
from nextpick.evaluation.stream import StreamReplay
from nextpick.records.metadata import SideFeatures
from nextpick.serving.loaded_release import LoadedRelease
from tests.support.preference_shift import ShiftScorer, generate_shift_logs
from tests.support.synthetic_events import train_release

LIST_LENGTH = 20


@pytest.fixture(scope="module")
def hit_rates(tmp_path_factory):
    directory, settings = tmp_path_factory.mktemp("shop"), Settings(device="cpu")
    paths = directory / "train.csv", directory / "test.csv"
    for path, log in zip(paths, generate_shift_logs(seed=0, events_after_shift=5000), strict=True):
        log.write_csv(path)
    training_events, test_events = (EventFile(path).read_events() for path in paths)
    release = LoadedRelease(train_release(training_events, ["gru"]), settings)
    _, sessions = split_events("stream", training_events, test_events, settings.session_timeout)
    cases = build_next_item_cases(sessions, item_table=ItemTable(test_events["item_id"]))
    replay, scorer = StreamReplay(sessions, cases, settings, LIST_LENGTH), ShiftScorer(sessions, cases)
    lists = {
        "ranker": replay.predict_with_feed("next", release, SideFeatures(), has_ranker=True),
        "release": replay.predict_with_feed("next", release, SideFeatures(), has_ranker=False),
        "popularity": scorer.predict_with_popularity(LIST_LENGTH),
    }
    return {name: scorer.compute_hit_rates(each) for name, each in lists.items()}


def test_release_alone_falls_below_popularity(hit_rates):
    assert hit_rates["release"].before_shift > 2 * hit_rates["popularity"].before_shift
    assert hit_rates["release"].after_shift[-1] < hit_rates["popularity"].after_shift[-1]


def test_ranker_exceeds_popularity_in_every_window(hit_rates):
    assert np.greater(hit_rates["ranker"].after_shift, hit_rates["popularity"].after_shift).all()


def test_ranker_recovers_80_percent_within_5000_events(hit_rates):
    assert np.mean(hit_rates["ranker"].after_shift[-2:]) >= 0.8 * hit_rates["ranker"].before_shift
