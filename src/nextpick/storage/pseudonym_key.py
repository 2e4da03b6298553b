"""The store's secret key for the pseudonyms that replace user ids in releases."""

import secrets

from nextpick.storage.object_store import CorruptDataError, ObjectStore

KEY_PATH = "keys/pseudonyms"
KEY_BYTES = 32


def load_or_create_key(store: ObjectStore, new_key: bytes = b"") -> bytes:
    """Return the store's key. A store without one gets `new_key`, or a random key if that is empty."""
    if (key := store.read_file(KEY_PATH)) is None:
        store.create_file(KEY_PATH, new_key or secrets.token_bytes(KEY_BYTES))
        key = store.read_file(KEY_PATH) or b""  # A concurrent writer may have created it first.
    if len(key) != KEY_BYTES:
        raise CorruptDataError(f"{KEY_PATH} in the store has {len(key)} bytes; expected {KEY_BYTES}. Restore it.")
    return key
