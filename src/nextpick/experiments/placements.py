"""Assigns users and sessions to the variants of the experiment on a placement."""

import time
from bisect import bisect_right
from collections.abc import Mapping
from hashlib import blake2b
from itertools import accumulate
from typing import NamedTuple

import msgspec

from nextpick.config.experiments import Experiment
from nextpick.records.impressions import Exposure, Unit

_HASH_BYTES = 6  # few enough for a float to hold the hash exactly


class VariantAssignment(NamedTuple):
    experiment: str
    variant: str
    feed: str | None  # None for an external variant
    exposure: Exposure | None  # None if the request has no id, and so does not count in the experiment


class _RunningExperiment:
    def __init__(self, name: str, experiment: Experiment) -> None:
        self._name, self._unit, self._variants = name, experiment.unit, experiment.get_ordered_variants()
        self._variant_names = list(self._variants)
        split = {variant_name: variant.percent for variant_name, variant in self._variants.items()}
        self._split = msgspec.json.encode(split).decode()
        *upper_bounds, total = accumulate(split.values())
        self._hash_bounds = [bound / total * 256**_HASH_BYTES for bound in upper_bounds]
        definition = msgspec.json.encode([name, experiment.placement, experiment.unit, self._variants])
        self.definition_id = blake2b(definition, digest_size=4).hexdigest()
        self._applied_time = time.time()

    def assign_variant(self, user_id: str | None, session_id: str | None) -> VariantAssignment:
        unit: Unit = "user" if user_id and (self._unit == "user" or not session_id) else "session"
        if (unit_id := user_id if unit == "user" else session_id) is None:
            return VariantAssignment(self._name, name := self._variant_names[0], self._variants[name].feed, None)
        # The name makes experiments independent of each other. The split is not hashed, so that raising a variant's
        # percent adds units to it instead of assigning all of them again.
        digest = blake2b(f"{self._name}\0{unit_id}".encode(), digest_size=_HASH_BYTES, person=b"experiment").digest()
        name = self._variant_names[bisect_right(self._hash_bounds, int.from_bytes(digest))]
        exposure = Exposure(self._name, name, unit, self._split, self.definition_id, self._applied_time)
        return VariantAssignment(self._name, name, self._variants[name].feed, exposure)


class PlacementExperiments:
    """An assignment depends only on the settings and the id, so workers agree without any shared state."""

    def __init__(self, experiments: Mapping[str, Experiment]) -> None:
        self._by_placement: dict[str, _RunningExperiment] = {}
        self.set_experiments(experiments)

    def set_experiments(self, experiments: Mapping[str, Experiment]) -> bool:
        """Replace all experiments, and return whether any has changed. An unchanged one keeps its `applied_time`."""
        previous, self._by_placement = self._by_placement, {}
        for name, experiment in experiments.items():
            new, old = _RunningExperiment(name, experiment), previous.get(experiment.placement)
            self._by_placement[experiment.placement] = old if old and old.definition_id == new.definition_id else new
        return self._by_placement != previous

    def assign_variant(self, placement: str, user_id: str | None, session_id: str | None) -> VariantAssignment | None:
        """Assign on the experiment's unit, or on the other id if that is missing. With no id, return the control."""
        experiment = self._by_placement.get(placement)
        return experiment.assign_variant(user_id, session_id) if experiment else None
