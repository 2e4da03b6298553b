import pytest

from nextpick.data import event_files
from nextpick.data.event_files import EventFile
from nextpick.errors import NextpickError
from nextpick.records.mapping import EventMapping
from nextpick.storage.history import History
from nextpick.storage.history_imports import import_file, remove_import
from nextpick.storage.history_parts import PARTS_DIRECTORY
from tests.support.event_history import read_stored_item_ids


@pytest.fixture
def csv_path(tmp_path, monkeypatch):
    """Return a file that is read in two chunks."""
    monkeypatch.setattr(event_files, "CHUNK_ROWS", 2)
    path = tmp_path / "events.csv"
    path.write_text("session_id,item_id,timestamp,sku\ns,c,300,x\ns,a,100,y\nt,b,200,z\n")
    return path


def test_import_with_other_map_option_replaces_first_import(store, csv_path):
    for mapping in {}, {"item_id": "sku"}:
        import_file(History(store), EventFile(csv_path, mapping))
    assert read_stored_item_ids(store) == ["x", "y", "z"]


def test_import_with_other_mapping_settings_replaces_first_import(store, csv_path):
    for fields in {}, {"item_id": "sku"}:
        import_file(History(store), EventFile(csv_path, settings_mapping=EventMapping(fields=fields)))
    assert read_stored_item_ids(store) == ["x", "y", "z"]


def test_failed_import_leaves_no_parts(store, history, csv_path):
    csv_path.write_text(csv_path.read_text() + "t,d,noon,w\n")
    with pytest.raises(NextpickError, match="line 5"):
        import_file(history, EventFile(csv_path))
    assert read_stored_item_ids(store) == store.list_directory(PARTS_DIRECTORY) == []


def test_removed_import_can_be_imported_again(history, csv_path):
    import_file(history, file := EventFile(csv_path))
    [record] = history.state.imports.values()
    remove_import(history, record.id)
    assert (history.read_events().height, import_file(history, file)) == (0, 3)


def test_default_read_options_match_those_that_format_1_stored(history, csv_path):
    """Any other serialization would make a repeated import replace the stored one."""
    import_file(history, EventFile(csv_path))
    [record] = history.state.imports.values()
    assert record.read_options == '[{},[],{"fields":{},"ignore":[],"types":{}}]'
