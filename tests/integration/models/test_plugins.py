"""Plug-ins of each family in feeds, in `evaluate` and under the contract suite."""

import onnx
import pytest

from nextpick.config.feeds import Feed
from nextpick.data.sequences import sessionize
from nextpick.errors import ModelContractError
from nextpick.evaluation.evaluator import Evaluator
from nextpick.evaluation.splits import split_events
from nextpick.leaderboard.runner import run_leaderboard
from nextpick.leaderboard.tasks import select_feeds
from nextpick.models.testing import check_model
from nextpick.recommender import Recommender
from nextpick.releases import artifacts
from nextpick.training.candidate import build_release
from nextpick.training.user_rows import remove_users
from tests.support.model_releases import generate_dataset
from tests.support.plugins import (
    SASREC,
    enter_plugin_directory,
    generate_order_rows,
    read_guide_blocks,
    write_guide_files,
)
from tests.support.synthetic_events import build_event_frame, ignore_progress, make_training_job, train_release

VARIANTS_SOURCE = """
from my_models import SasRec
from nextpick.models.collaborative.popular import Popular
from nextpick.models.hybrid.social import Social
from nextpick.models.sequential.gru import Gru

class MyGru(Gru): pass
class MyPopular(Popular): pass
class MySocial(Social): pass

class MisnamedTable(Popular):
    user_table_name = "tastes"

class Bidirectional(SasRec):
    def encode_sessions(self, sessions):
        return self.items(sessions.items) + self.items(sessions.items).mean(1, keepdim=True)

class LastStepOnly(SasRec):
    def encode_sessions(self, sessions):
        return super().encode_sessions(sessions)[:, -1]

class NoPaddingRow(Popular):
    def get_item_embeddings(self):
        return super().get_item_embeddings()[1:]

class Branching(Popular):
    def encode_queries(self, histories):
        return super().encode_queries(histories) * (1 if histories.items.sum() >= 0 else 2)
"""
SHORT_TRAINING = {"max_epochs": 2}


@pytest.fixture(scope="module", autouse=True)
def directory(tmp_path_factory):
    with enter_plugin_directory(tmp_path_factory.mktemp("plugins")) as directory:
        write_guide_files(directory)
        (directory / "variants.py").write_text(VARIANTS_SOURCE)
        yield directory


@pytest.fixture(scope="module")
def events():
    return build_event_frame(generate_order_rows(200))


def test_guide_model_passes_the_contract():
    exec(read_guide_blocks("python")[1])


@pytest.mark.parametrize(
    ("class_name", "message"),
    [
        ("Bidirectional", "depends on later steps"),
        (
            "LastStepOnly",
            r"returned torch.float32 \[3, 64\]; expected torch.float32 \[batch = 3, steps = 40, dim = 64\]",
        ),
        ("NoPaddingRow", r"get_item_embeddings returned .* expected torch.float32 \[items \+ 1 = 41, dim\]"),
        ("Branching", "cannot be exported to ONNX; it must not branch"),
    ],
)
def test_contract_violation_gives_the_cause(class_name, message):
    with pytest.raises(AssertionError, match=message):
        check_model(f"variants:{class_name}", is_personalized=False)


@pytest.mark.parametrize(
    ("class_name", "message"),
    [
        ("Bidirectional", "later steps"),
        ("NoPaddingRow", "items \\+ 1"),
        ("MisnamedTable", "user_table_name = 'tastes'"),
    ],
)
def test_training_stops_at_a_contract_violation(events, class_name, message):
    with pytest.raises(ModelContractError, match=message):
        train_release(events, [f"variants:{class_name}"])


def test_plugins_of_every_family_serve_in_one_feed(events):
    params = {SASREC: SHORT_TRAINING, "variants:MyGru": SHORT_TRAINING | {"min_steps_per_epoch": 25}}
    feed = Feed((SASREC, "variants:MyGru", "variants:MyPopular"), params=params)
    job = make_training_job(feed_name="mine", feeds={"mine": feed})
    release = build_release(job, sessionize(events, 1800))
    response = Recommender(release, job.settings).recommend(["a1", "b1"], user_id="new")
    assert (response.model, response.items[0]) == ("+".join(feed.models), "hub")
    assert not [path for path in release.files if ":" in path]


def test_evaluate_scores_a_plugin_under_its_name(events):
    job = make_training_job()
    evaluator = Evaluator("next", split_events("next", events, None, 1800), job.side_features, job.settings, [5])
    feeds = select_feeds("next", ["variants:MyPopular"], job.settings)
    rows = run_leaderboard(evaluator, feeds, ignore_progress).to_dict()
    assert rows["variants:MyPopular"]["recall@5"] == rows["popular"]["recall@5"] > 0


def test_erasure_clears_a_plugins_user_table():
    events, side_features = generate_dataset()
    release = train_release(events, ["variants:MySocial"], feed_name="mine", side_features=side_features)
    remove_users(release.manifest, release.files, [1])
    graph = onnx.load_from_string(release.files[f"variants--MySocial/{artifacts.QUERY_GRAPH}"]).graph
    [table] = (onnx.numpy_helper.to_array(each) for each in graph.initializer if each.name == "model.tastes")
    assert (table[1].any(), table[2].any()) == (False, True)
