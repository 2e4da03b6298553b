import csv
import json
import socket
import time
from unittest.mock import patch

import polars as pl
import pytest
from click.testing import CliRunner

from nextpick import batch
from nextpick.cli.main import nextpick
from nextpick.data.recommendation_files import open_recommendation_file
from nextpick.errors import NextpickError, UsageError
from nextpick.recommender import Recommender
from nextpick.storage.erasures import ErasureLog
from nextpick.storage.history import History
from nextpick.storage.object_store import ObjectStore
from tests.support.synthetic_events import build_event_frame, get_taste


@pytest.fixture
def store(tmp_path, monkeypatch, save_releases, ascending_release, for_you_release):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("nextpick.cli.recommend.interrupt_on_signals", lambda: None)
    save_releases(tmp_path / "store", ascending_release)
    return save_releases(tmp_path / "store", for_you_release).store


@pytest.fixture
def closed_address():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


def add_events(store: ObjectStore, *events):
    """Add recent events to the history, each given as user id, session id, item number and event type."""
    (history := History(store)).refresh()
    rows = [
        {"user_id": user_id, "session_id": session_id, "item_id": f"item-{number}", "event_type": event_type}
        | {"timestamp": time.time() - 100 + index}
        for index, (user_id, session_id, number, event_type) in enumerate(events)
    ]
    assert history.commit_events(build_event_frame(rows))


def run_recommend(*arguments, output="lists.parquet", kafka_flags=("--no-kafka",)):
    flags = "--store", "store", "--device", "cpu", "--output", output, *kafka_flags
    return CliRunner().invoke(nextpick, ["recommend", *arguments, *flags], catch_exceptions=False)


def read_lists():
    return dict(pl.read_parquet("lists.parquet").select("user_id", "items").iter_rows())


def test_all_users_get_lists_from_their_latest_events(store, monkeypatch):
    monkeypatch.setattr(batch, "SHARD_USER_COUNT", 7)
    add_events(store, *((f"u{number:02}", f"s{number}", number, "view") for number in reversed(range(30))))
    run_recommend("--all-users", "--count", "3")
    assert [(user_id, items[0], len(items)) for user_id, items in read_lists().items()] == [
        (f"u{number:02}", f"item-{number + 1}", 3) for number in range(30)
    ]


@pytest.mark.parametrize("event_type", ["purchase", "dislike"])
@pytest.mark.parametrize("user_id", ["u", None], ids=["logged in", "before login"])
def test_bought_or_disliked_item_is_left_out(store, user_id, event_type):
    add_events(store, (user_id, "s1", 8, event_type), ("u", "s1", 6, "view"), ("u", "s2", 7, "view"))
    run_recommend("--all-users", "--count", "60")
    assert "item-8" not in read_lists()["u"]
    assert "item-8" not in Recommender.load("store", use_kafka=False).recommend(["item-7"], user_id="u").items


def test_erased_user_is_left_out(store, tmp_path):
    add_events(store, ("kept", "s1", 1, "view"), ("erased", "s2", 2, "view"))
    ErasureLog(store).add_erasure(["erased"])
    (tmp_path / "users.txt").write_text("erased\nkept\n")
    for arguments in ["--all-users"], ["--users", "users.txt"]:
        run_recommend(*arguments)
        assert list(read_lists()) == ["kept"]


@pytest.mark.parametrize(
    "content",
    [
        "user-3\nnobody\nuser-2\nuser-3\n",
        "customer_id\r\nuser-3\r\nnobody\r\nuser-2\r\n",
        "\ufeffemail;User ID\na;user-3\nb;nobody\nc;user-2\n",
        '{"user_id": "user-3"}\n{"user_id": "nobody"}\n{"user_id": "user-2"}\n',
    ],
)
def test_users_file_gives_one_row_for_each_user_in_order(store, tmp_path, content):
    (tmp_path / "users.txt").write_text(content)
    run_recommend("--feed", "for_you", "--users", "users.txt")
    lists = read_lists()
    assert list(lists) == ["user-3", "nobody", "user-2"]
    assert (get_taste(lists["user-3"][0]), len(lists["nobody"]), get_taste(lists["user-2"][0])) == (3, 20, 2)


def test_all_users_with_no_history_says_what_to_do(store):
    with pytest.raises(NextpickError, match="nextpick import"):
        run_recommend("--all-users")


def test_unavailable_kafka_is_reported(store, closed_address):
    add_events(store, ("u", "s", 1, "view"))
    assert "Kafka was not read" in run_recommend("--all-users", kafka_flags=("--brokers", closed_address)).output
    assert read_lists()["u"][0] == "item-2"


async def test_recommender_works_with_no_broker_inside_an_event_loop(store, closed_address, caplog):
    recommender = Recommender.load("store", brokers=closed_address)
    assert recommender.recommend(["item-7"], user_id="u").items[0] == "item-8"
    assert caplog.text.count("Could not read Kafka") == 1


def test_kafka_is_not_contacted_unless_brokers_is_set(store, monkeypatch, caplog):
    monkeypatch.delenv("NEXTPICK_BROKERS")
    add_events(store, ("u", "s", 1, "view"))
    with patch("nextpick.streams.ingest.live_reader.list_partitions", side_effect=AssertionError("contacted Kafka")):
        assert Recommender.load("store").recommend(["item-7"], user_id="u").items[0] == "item-8"
        assert "Kafka was not read" in run_recommend("--all-users", kafka_flags=()).output
    assert not caplog.records


def test_recommender_refresh_finds_a_new_purchase(store):
    recommender = Recommender.load("store", use_kafka=False)
    assert recommender.rank(["x", "item-30", "item-8"], ["item-7"], user_id="u").items == ["item-8", "item-30", "x"]
    add_events(store, ("u", "s", 8, "purchase"))
    recommender.refresh()
    assert recommender.rank(["x", "item-30", "item-8"], ["item-7"], user_id="u").items == ["item-30", "item-8", "x"]


def test_recommender_follows_a_user_whom_the_release_lacks(store):
    add_events(store, ("t", "s1", 3, "view"), ("u", "s2", 30, "view"), ("v", "s3", 50, "view"))
    recommender = Recommender.load("store", use_kafka=False)
    assert recommender.recommend(user_id="u").items[0] == "item-31"
    add_events(store, ("u", "s4", 40, "impression"), ("u", "s4", 31, "view"))
    recommender.refresh()
    assert recommender.recommend(user_id="u").items[0] == "item-32"


def test_recommender_of_a_user_feed_follows_a_user_whom_the_release_lacks(store):
    add_events(store, *(("u", "s", number, "view") for number in (41, 43, 45)))
    assert get_taste(Recommender.load("store", "for_you", use_kafka=False).recommend(user_id="u").items[0]) == 4


def test_recommender_drops_the_events_of_an_erased_user(store):
    add_events(store, ("erased", "s1", 3, "view"), ("kept", "s2", 30, "view"))
    (recommender := Recommender.load("store", use_kafka=False)).recommend(user_id="erased")
    ErasureLog(store).add_erasure(["erased"])
    recommender.refresh()
    assert [recommender.recommend(user_id=each).model == "popular" for each in ("erased", "kept")] == [True, False]


def test_cart_event_on_a_sibling_cancels_a_removal(store):
    add_events(store, ("u", "s1", 8, "remove_from_cart"), ("u", "s2", 50, "cart"))
    recommender = Recommender.load("store", use_kafka=False)
    recommender.describe({"item_id": f"item-{number}", "group_id": "g"} for number in (8, 50))
    assert recommender.recommend(["item-7"], user_id="u").items[0] == "item-8"


ROWS = [
    {"user_id": "=1+1", "items": ["@a", 'b,"c"'], "scores": [0.5, -1.0]},
    {"user_id": "é", "items": [], "scores": []},
]


def test_csv_has_json_lists_and_no_formula(tmp_path):
    with open_recommendation_file(tmp_path / "lists.csv") as append_rows:
        append_rows(pl.DataFrame(ROWS))
    _, *rows = csv.reader((tmp_path / "lists.csv").read_text().splitlines())
    assert [(user_id, json.loads(items), json.loads(scores)) for user_id, items, scores in rows] == [
        ("'=1+1", ["@a", 'b,"c"'], [0.5, -1.0]),
        ("é", [], []),
    ]


def test_json_lines_hold_the_rows_unchanged(tmp_path):
    with open_recommendation_file(tmp_path / "lists.jsonl") as append_rows:
        append_rows(pl.DataFrame(ROWS))
    assert list(map(json.loads, (tmp_path / "lists.jsonl").read_text().splitlines())) == ROWS


def test_failure_leaves_the_previous_file_and_no_other(tmp_path):
    (path := tmp_path / "lists.csv").write_text("previous")
    with pytest.raises(KeyboardInterrupt), open_recommendation_file(path) as append_rows:
        append_rows(pl.DataFrame(ROWS))
        raise KeyboardInterrupt
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "previous")


def test_unknown_output_format_is_refused(store):
    with pytest.raises(UsageError, match=r"\.parquet"):
        run_recommend("--all-users", output="lists.xlsx")
