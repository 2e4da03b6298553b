"""The leaderboard, its report, and the `evaluate` command."""

import json
import re
from math import isfinite
from unittest.mock import patch

import pytest
from click.testing import CliRunner

from nextpick.cli.main import nextpick
from nextpick.config.model_specs import MODEL_SPECS
from nextpick.leaderboard.report import render_report
from nextpick.leaderboard.runner import run_leaderboard
from nextpick.leaderboard.tasks import select_feeds
from tests.support.evaluation import SETTINGS, build_evaluator, generate_parity_ratings
from tests.support.synthetic_events import generate_ring_events, ignore_progress


def run_evaluate(*arguments):
    return CliRunner().invoke(nextpick, ["evaluate", *map(str, arguments)])


@pytest.fixture(scope="module")
def rating_leaderboard():
    feeds = select_feeds("rating", ["acf", "convmf", "autorec-user"], SETTINGS)
    with patch.object(MODEL_SPECS["acf"].load_class(), "train_epochs", side_effect=RuntimeError("<b>broken</b>")):
        return run_leaderboard(build_evaluator("rating", generate_parity_ratings()), feeds, ignore_progress)


def test_failed_or_skipped_model_does_not_stop_others(rating_leaderboard):
    assert [row.name for row in rating_leaderboard.rows] == ["autorec-user", "bias"]
    assert list(rating_leaderboard.failed) == ["acf"]
    assert "item text" in rating_leaderboard.skipped["convmf"]


def test_rating_model_beats_bias_baseline(rating_leaderboard):
    rows = rating_leaderboard.to_dict()
    assert rows["autorec-user"]["rmse"] < 1 < rows["bias"]["rmse"]
    assert rows["autorec-user"]["auc"] > 0.95
    assert rows["bias"]["cases"] == 120 * 4


def test_report_is_self_contained_and_escapes_text(rating_leaderboard):
    page = render_report(rating_leaderboard, {"events": "<script>alert(1)</script>.csv"})
    assert "&lt;script&gt;alert(1)" in page and "&lt;b&gt;broken" in page
    assert not re.search(r"<script|<b>|<link|src=|href=\"[^#]|url\([^#]", page)
    assert page.count("<svg") == 3
    assert rating_leaderboard.rows[0].format_value("rmse") in page


def test_report_defines_every_column(rating_leaderboard):
    page = render_report(rating_leaderboard, {})
    columns = set(re.findall(r"<th>(\w+)</th>", "".join(re.findall(r"<thead>.*</thead>", page)))) - {"model"}
    assert "rmse" in columns
    assert set(re.findall(r"<dt>(\w+)</dt>", page.partition('id="definitions"')[2])) == columns


def test_evaluate_prints_finite_metrics_despite_skipped_model(tmp_path):
    generate_parity_ratings().select("user_id", "item_id", "rating").write_csv(tmp_path / "ratings.csv")
    files = "--events", tmp_path / "ratings.csv", "--report", tmp_path / "report.html"
    result = run_evaluate(*files, "--models", "itemknn,social", "--positive-from", 4, "--k", 1, "--k", 5, "--json")
    assert str(result.exception) == "Could not score social."
    rows = json.loads(result.stdout)
    assert list(rows) == ["itemknn", "popular"]
    assert all(type(value) in (int, float) and isfinite(value) for row in rows.values() for value in row.values())
    assert {"precision@1", "ndcg@5", "recall@5_ci95", "cases", "train_seconds", "serve_ms"} <= rows["popular"].keys()
    assert rows["itemknn"]["recall@5"] > 1.5 * rows["popular"]["recall@5"]
    page = (tmp_path / "report.html").read_text()
    assert "recall@M" in page and page.count("<dt>mrr@k</dt><dd>Mean reciprocal rank") == 1


def test_evaluate_scores_test_file_beside_popular_baseline(tmp_path):
    generate_ring_events(1).write_csv(tmp_path / "train.csv")
    (tmp_path / "test.csv").write_text("session_id,item_id\n" + "".join(f"s,item-{n}\n" for n in (1, 2, 3, 4, "new")))
    files = "--events", tmp_path / "train.csv", "--test", tmp_path / "test.csv"
    rows = json.loads(run_evaluate(*files, "--models", "gru", "--k", 1, "--k", 5, "--min-prefix", 2, "--json").stdout)
    assert rows["gru"]["train_seconds"] > 0
    expected = dict.fromkeys(["recall@1", "mrr@1", "recall@5", "mrr@5"], 2 / 3) | {"cases": 3}
    assert {key: rows["gru"][key] for key in expected} == pytest.approx(expected, abs=1e-4)
    assert rows["popular"]["cases"] == 3
    assert rows["popular"]["recall@1"] < 0.5


def test_stream_task_compares_ranker_with_release_alone_and_counting(tmp_path):
    generate_ring_events(1, session_count=800, has_timestamps=True).write_csv(tmp_path / "events.csv")
    files = "--events", tmp_path / "events.csv", "--report", tmp_path / "report.html"
    rows = json.loads(run_evaluate(*files, "--task", "stream", "--models", "itemknn", "--json").stdout)
    assert rows.keys() == {"itemknn", "itemknn (release alone)", "counting"}
    assert all(row["recall@20_hour_1"] == row["recall@20"] > 0.5 for row in rows.values())
    assert "recall@20 by hour" in (tmp_path / "report.html").read_text()
