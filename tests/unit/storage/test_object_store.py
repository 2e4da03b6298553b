import io
import os
from pathlib import Path

import pytest


def test_create_file_does_not_overwrite(store):
    assert store.create_file("name", b"first")
    assert not store.create_file("name", b"second")
    assert store.read_file("name") == b"first"


def test_create_file_accepts_retry_of_same_content(store):
    assert [store.create_file("name", b"content") for _ in range(2)] == [True, True]


def simulate_nfs_lookup_cache(monkeypatch, cached_missing_path):
    """Fail lookups of `cached_missing_path` until its parent directory is opened, as an NFS client does."""
    is_cached = True

    def wrap_lookup(open_path):
        def look_up_path(path, *arguments, **options):
            nonlocal is_cached
            is_cached = is_cached and Path(path) != cached_missing_path.parent
            if is_cached and Path(path).is_relative_to(cached_missing_path):
                raise FileNotFoundError(path)
            return open_path(path, *arguments, **options)

        return look_up_path

    monkeypatch.setattr("builtins.open", wrap_lookup(open))
    monkeypatch.setattr(io, "open", wrap_lookup(io.open))
    monkeypatch.setattr(os, "scandir", wrap_lookup(os.scandir))


@pytest.mark.parametrize("cached_missing_name", ["erasures/log/00000001.json", "erasures"])
def test_read_file_bypasses_nfs_negative_lookup_cache(tmp_path, store, monkeypatch, cached_missing_name):
    store.create_file("erasures/log/00000001.json", b"content")
    with monkeypatch.context() as patch:
        simulate_nfs_lookup_cache(patch, tmp_path / "store" / cached_missing_name)
        assert store.read_file("erasures/log/00000001.json") == b"content"
