from unittest.mock import patch

import pytest
from click.testing import CliRunner

from nextpick.cli.main import nextpick
from nextpick.errors import NextpickError


@pytest.fixture
def check_file(tmp_path, monkeypatch):
    """Return a function that runs `check` on a file of the given lines."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nextpick.toml").write_text('[mapping]\nignore = ["scroll"]')

    def check_file(lines, *options):
        (tmp_path / "log").write_text("\n".join(lines))
        return CliRunner().invoke(nextpick, ["check", "log", *options])

    return check_file


def test_check_continues_past_invalid_rows(check_file):
    rows = "s,1,view,4", "s,2,view,good", "s,,scroll,", ",3,view,", "s,4,cart,bad", "s,5,cart,"
    result = check_file(["session_id,sku,event_type,rating", *rows], "--map", "item_id=sku")
    for line in (
        "log: 2 events would be read, 1 ignored, 1 left out, 2 refused",
        "Ignored types: scroll (1)",
        "Left out 1, first at line 5",
        "Refused 2, first at line 3: cannot read rating 'good'",
        '{"item_id":"5","event_type":"cart","session_id":"s"}',
    ):
        assert line in result.output
    assert isinstance(result.exception, NextpickError)


def test_valid_links_file_passes(check_file):
    result = check_file(["user_id,friend_id", "1,2"], "--as", "links")
    assert (result.exit_code, result.output.splitlines()[0]) == (0, "log: 1 links would be read, 0 refused")


@pytest.mark.parametrize("record_type", ["events", "items"])
@pytest.mark.parametrize("depth", [127, 128, 5000, 100_000])
def test_file_has_same_depth_limit_as_topic(check_file, record_type, depth):
    rows = (f'{{"session_id": "s", "item_id": {n}, "x": {"[" * n}{"]" * n}}}' for n in (1, depth))
    result = check_file(rows, "--as", record_type)
    assert ("nested more than 128 levels" in result.output) == (result.exit_code == 1) == (depth > 127)


def test_unread_columns_are_named(check_file):
    result = check_file(["session_id,sku,date,time", "s,a,2026-11-03,18:30:00"], "--map", "item_id=sku")
    assert "Unread columns: date, time" in result.output.splitlines()


def test_share_of_ids_missing_from_catalogue(check_file, tmp_path):
    (tmp_path / "items").write_text("sku,name\na,Hat\n")
    options = "--items", "items", "--map", "item_id=sku", "--map", "title=name"
    result = check_file(["session_id,item_id", "s,a", "s,b", "t,b", "u,b"], *options)
    assert "lacks 1 of 2 item ids (50.0%), which are in 75.0% of the events. Most frequent: b" in result.output


def test_merged_variant_rows_are_counted(check_file):
    result = check_file(["Handle,Title,Variant Price", "hat,Hat,5", "hat,,6"], "--as", "items")
    assert "Variant rows merged into their items: 1" in result.output


def test_check_warns_once_about_encoding(check_file, tmp_path):
    (tmp_path / "latin").write_text("session_id,item_id\ns,café crème\n", "cp1252")
    with patch("nextpick.data.tables.log") as log:
        assert CliRunner().invoke(nextpick, ["check", "latin"]).exit_code == 0
    log.warning.assert_called_once()
