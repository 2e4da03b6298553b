"""Assigns sessions and users to the variants of a canary."""

from hashlib import blake2b
from typing import Literal, NamedTuple


class CanaryAssignment(NamedTuple):
    canary_number: int
    variant: Literal["canary", "control"]

    def encode(self) -> int:
        """Return the form that the changelog stores: the canary's number, negated for the control variant."""
        return self.canary_number if self.variant == "canary" else -self.canary_number


NO_ASSIGNMENT = 0  # the stored form, for a session that began while there was no canary


def assign_variant(canary_number: int, canary_percent: int, key: str) -> CanaryAssignment:
    """Hash `key` instead of drawing at random, so that events replayed after a crash get the same variant."""
    digest = int.from_bytes(blake2b(f"{canary_number}:{key}".encode(), digest_size=4).digest())
    return CanaryAssignment(canary_number, "canary" if digest % 100 < canary_percent else "control")
