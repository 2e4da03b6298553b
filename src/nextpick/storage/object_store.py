"""The store: write-once files in a local directory or under an fsspec URL."""

import os
import random
import secrets
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from http import HTTPStatus
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem

from nextpick.errors import NextpickError

CHANGE_TOKEN_NAME = "change_token"
CONFLICT_BACKOFF_SECONDS = 0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2


class StoreError(NextpickError):
    """The store is unreachable, or its contents cannot be read."""


class CorruptDataError(StoreError):
    """The store is reachable, but a file in it is missing or corrupt."""


class ObjectStore:
    """Each `name` is a path relative to `url`. Any failure of the back end raises `StoreError`."""

    def __init__(self, url: str) -> None:
        try:
            self._filesystem, self._root = fsspec.url_to_fs(url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise StoreError(f"Cannot open the store: {error}. S3 needs the extra `s3`.") from None
        self.is_local = isinstance(self._filesystem, LocalFileSystem)
        # For a concurrent download s3fs first requests the size, which costs a HEAD, and a LIST if the key is missing.
        self._read_options = {"max_concurrency": 1} if "s3" in self._filesystem.protocol else {}

    def exists(self) -> bool:
        with self._access_path("") as path:
            return bool(self._filesystem.exists(path))

    def read_file(self, name: str) -> bytes | None:
        """Return the content of `name`, or None if it does not exist."""
        with self._access_path(name) as path, suppress(FileNotFoundError):
            if self.is_local:
                return _read_local_file(Path(path))
            return self._filesystem.cat_file(path, **self._read_options)
        return None

    def create_file(self, name: str, content: bytes) -> bool:
        """Write `name` atomically unless it exists. Return False if it exists with other content."""
        with self._access_path(name) as path:
            try:
                if self.is_local:
                    _create_local_file(Path(path), content)
                else:
                    self._upload_object(path, content, mode="create")
            except OSError:  # S3 servers differ in the error that they return for an existing key.
                if (existing_content := self.read_file(name)) is None:
                    raise
                # A request whose response was lost is retried, and then conflicts with its own write.
                return existing_content == content
        return True

    def list_directory(self, name: str) -> list[str]:
        """Return the sorted base names in the directory `name`, or an empty list if it does not exist."""
        with self._access_path(name) as path, suppress(FileNotFoundError):
            return sorted(child.rstrip("/").rpartition("/")[2] for child in self._filesystem.ls(path, detail=False))
        return []

    def delete_path(self, name: str) -> None:
        """Delete the file or directory `name`, if it exists. Raises `StoreError` if any file cannot be deleted."""
        with self._access_path(name) as path:
            with suppress(FileNotFoundError):
                self._filesystem.rm(path, recursive=True)
            # The bulk delete of s3fs discards the errors of single keys, whereas `rm_file` raises them.
            for remaining_path in self._filesystem.find(path):
                with suppress(FileNotFoundError):
                    self._filesystem.rm_file(remaining_path)

    def read_change_token(self) -> bytes | None:
        """Return a value that changes after each append to any log of a remote store, so one request polls them all."""
        return self.read_file(CHANGE_TOKEN_NAME)

    def update_change_token(self) -> None:
        """Overwrite the change token with a random value. A local store has none, since its logs are cheap to poll."""
        if not self.is_local:
            with self._access_path(CHANGE_TOKEN_NAME) as path:
                self._upload_object(path, secrets.token_hex(16).encode(), mode="overwrite")

    def _upload_object(self, path: str, content: bytes, mode: str) -> None:
        """Upload `content`, retrying on HTTP 409, with which S3 rejects a write that overlaps another of its key."""
        for backoff_seconds in CONFLICT_BACKOFF_SECONDS:
            try:
                self._filesystem.pipe_file(path, content, mode=mode)
                return
            except OSError as error:
                if not _is_write_conflict(error):
                    raise
            time.sleep(backoff_seconds * random.uniform(0.5, 1))
        self._filesystem.pipe_file(path, content, mode=mode)

    @contextmanager
    def _access_path(self, name: str) -> Iterator[str]:
        """Yield the full path of `name`, and convert any exception of the block to `StoreError`."""
        path = f"{self._root}/{name}"
        try:
            yield path
        except Exception as error:  # Each back end has its own exception types.
            raise StoreError(f"Cannot use {path} in the store: {error}") from error


def _is_write_conflict(error: OSError) -> bool:
    response = getattr(error.__cause__, "response", None)  # s3fs chains botocore's ClientError.
    return isinstance(response, dict) and (
        response.get("ResponseMetadata", {}).get("HTTPStatusCode") == HTTPStatus.CONFLICT
    )


def _read_local_file(path: Path) -> bytes:
    with suppress(FileNotFoundError):
        return path.read_bytes()
    _revalidate_directory(path.parent)
    return path.read_bytes()


def _revalidate_directory(directory: Path) -> None:
    """Make an NFS client discard its cached failed lookups in `directory`. Raises if `directory` does not exist.

    The client trusts a failed lookup until it sees the directory's modification time change, and caches that time for
    up to a minute. Opening the directory fetches it from the server (close-to-open consistency, see nfs(5)).
    """
    try:
        os.scandir(directory).close()
    except PermissionError:
        return  # A directory with only search permission cannot be opened.
    except FileNotFoundError:
        if directory == directory.parent:
            raise
        _revalidate_directory(directory.parent)  # The failed lookup of `directory` itself may be a cached one.
        os.scandir(directory).close()


def _create_local_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as temporary_directory:
        temporary_path = Path(temporary_directory) / path.name
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        # A link is atomic like a rename, but fails if `path` exists.
        os.link(temporary_path, path)
    # Without this, a log entry could name a missing file after a power failure. Some systems cannot sync a directory.
    with suppress(OSError), ExitStack() as cleanup:
        cleanup.callback(os.close, descriptor := os.open(path.parent, os.O_RDONLY))
        os.fsync(descriptor)
