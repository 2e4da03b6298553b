"""The store's handling of S3 errors, and its request counts."""

import pytest

from nextpick.storage.object_store import ObjectStore, StoreError
from tests.support.s3_mock import run_mock_s3


@pytest.fixture
def mock_s3():
    with run_mock_s3() as server:
        yield server


@pytest.mark.parametrize("name", ["parts/first", "parts"])
def test_delete_path_raises_when_s3_denies_delete(mock_s3, name):
    store = ObjectStore(mock_s3.store_url)
    store.create_file("parts/first", b"content")
    mock_s3.denies_deletes = True
    with pytest.raises(StoreError, match="Access Denied"):
        store.delete_path(name)


def test_delete_path_deletes_only_named_file_or_directory(store_url):
    store = ObjectStore(store_url)
    names = "parts/a", "parts/ab", "parts/b/nested/file", "parts/bc/file"
    for name in names:
        store.create_file(name, b"content")
    for name in "parts/a", "parts/b", "parts/missing":
        store.delete_path(name)
    assert [name for name in names if store.read_file(name)] == ["parts/ab", "parts/bc/file"]


def test_create_file_retries_after_write_conflict(mock_s3):
    mock_s3.conflict_count = 2
    assert ObjectStore(mock_s3.store_url).create_file("entry", b"content")
    assert mock_s3.objects == {"store/entry": b"content"}


def test_create_file_raises_when_write_conflicts_persist(mock_s3, monkeypatch):
    monkeypatch.setattr("nextpick.storage.object_store.CONFLICT_BACKOFF_SECONDS", (0, 0))
    mock_s3.conflict_count = 3
    with pytest.raises(StoreError, match="Write conflict"):
        ObjectStore(mock_s3.store_url).create_file("entry", b"content")


def test_read_file_makes_one_get_request(mock_s3):
    store = ObjectStore(mock_s3.store_url)
    mock_s3.objects["store/present"] = b"content"
    assert (store.read_file("present"), store.read_file("missing")) == (b"content", None)
    assert mock_s3.requests == [("GET", "store/present"), ("GET", "store/missing")]
