"""The names of plug-ins, and the import of their classes."""

import re

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextpick.config.feeds import Feed, FeedName
from nextpick.config.model_names import get_feed_name, get_safe_name, is_plugin_name
from nextpick.config.model_specs import MODEL_SPECS, get_model_spec
from nextpick.config.settings import Settings
from nextpick.errors import UsageError
from tests.support.plugins import enter_plugin_directory

IMPORTS = "from nextpick.models.base import HistoryModel\nfrom nextpick.models.collaborative.als import Als\n"
plugin_names = st.from_regex(
    r"[A-Za-z_]\w{0,30}(\.[a-z_]\w{0,9}){0,3}:[A-Z_]\w{0,20}", fullmatch=True, alphabet=st.characters(codec="ascii")
)


@pytest.fixture
def directory(tmp_path):
    with enter_plugin_directory(tmp_path):
        yield tmp_path


@pytest.mark.parametrize("name", ["absent_package.models:Model", "acme.sasrec"])
def test_settings_accept_a_plugin_that_is_not_importable(name):
    settings = Settings(feeds={"mine": Feed((name, "als"), params={name: {"any_field": 1}})})
    assert settings.get_feed("mine").models == (name, "als")


@pytest.mark.parametrize("name", ["sasrec", "../a:B", "a/b:C", "a:", ":B", "a:B:C", "a.b:C\n", "é.b", "a" * 99 + ":B"])
def test_malformed_name_is_rejected(name):
    with pytest.raises(ValueError, match=r"package\.module:Class"):
        Settings(feeds={"mine": Feed((name,))})


def test_plugin_name_stands_for_a_feed_of_that_model():
    assert Settings().get_feed("absent:Model") == Feed(("absent:Model",), based_on="user", exclude="current")


def test_names_with_the_same_directory_are_rejected():
    with pytest.raises(ValueError, match="distinct"):
        Settings(feeds={"mine": Feed(("a.b-c", "a-b.c"))})


@given(plugin_names)
def test_plugin_name_gives_a_valid_feed_name_and_directory(name):
    assert is_plugin_name(name)
    assert msgspec.convert(get_feed_name(name), FeedName)
    assert re.fullmatch(r"[\w-]+", get_safe_name(name))


def test_long_names_with_the_same_ending_have_distinct_feeds():
    assert get_feed_name(f"a.{'m' * 50}:Model") != get_feed_name(f"b.{'m' * 50}:Model")


def test_builtin_names_are_their_own_directories_and_feeds():
    assert [(get_safe_name(name), get_feed_name(name)) for name in MODEL_SPECS] == [
        (name, name) for name in MODEL_SPECS
    ]


def test_entry_point_resolves_to_its_class(directory, monkeypatch):
    (directory / "acme_models.py").write_text(f"{IMPORTS}class Model(Als): pass")
    (metadata_directory := directory / "acme-1.0.dist-info").mkdir()
    (metadata_directory / "METADATA").write_text("Name: acme\nVersion: 1.0\n")
    (metadata_directory / "entry_points.txt").write_text("[nextpick.models]\nacme.model = acme_models:Model\n")
    monkeypatch.syspath_prepend(directory)
    spec = get_model_spec("acme.model")
    assert (spec.family, spec.load_class().__module__) == ("history", "acme_models")


def test_missing_entry_point_error_names_the_group():
    with pytest.raises(UsageError, match=r"acme\.absent is not an installed entry point of the group nextpick\.models"):
        get_model_spec("acme.absent")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import absent_library", "No module named 'absent_library'. Install it"),
        ("1 / 0", r"ZeroDivisionError: division by zero \(.*broken.py, line 3\)"),
        ("def (", r"SyntaxError.*broken.py, line 3"),
        ("", "has no attribute 'Model'"),
        ("class Model: pass", "is not a subclass of SessionModel, HistoryModel or SequenceEncoder"),
        ("class Model(HistoryModel): pass", "does not implement encode_queries, get_item_embeddings, train_epochs"),
        ("class Model(Als): config = {}", "expected an instance of HistoryConfig"),
    ],
)
def test_unusable_class_error_gives_the_cause(directory, source, message):
    (directory / "broken.py").write_text(IMPORTS + source)
    with pytest.raises(UsageError, match=f"model broken:Model.*{message}"):
        get_model_spec("broken:Model")


def test_subclass_inherits_the_spec_of_its_builtin_model(directory):
    (directory / "mine.py").write_text("from nextpick.models.hybrid.social import Social\nclass Model(Social): pass")
    assert get_model_spec("mine:Model") == msgspec.structs.replace(MODEL_SPECS["social"], class_path="mine:Model")
