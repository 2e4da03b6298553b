"""Hashes that replace user ids in releases.

A stored pseudonym is the keyed hash of the unkeyed hash. A release can therefore be trained without a store, and
a release of format 1, which holds unkeyed hashes, can be migrated without the user ids.
"""

from hashlib import blake2b


def hash_user_id(user_id: str, key: bytes = b"") -> int:
    """Return the 63-bit pseudonym of `user_id`. With an empty `key`, anyone can compute it: never store that."""
    unkeyed_hash = int.from_bytes(blake2b(user_id.encode(), digest_size=8).digest()) >> 1
    return apply_key(unkeyed_hash, key) if key else unkeyed_hash


def apply_key(unkeyed_hash: int, key: bytes) -> int:
    """Return the pseudonym under `key` of the user whose unkeyed hash is `unkeyed_hash`."""
    return int.from_bytes(blake2b(unkeyed_hash.to_bytes(8), digest_size=8, key=key).digest()) >> 1


def get_key_id(key: bytes) -> str:
    """Return a fingerprint that identifies `key` without revealing it."""
    return blake2b(digest_size=8, key=key, person=b"key id").hexdigest()
