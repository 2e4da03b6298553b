"""What a feed's online ranker has learned. It outlives releases, and workers exchange it."""

from typing import Annotated, Literal

import msgspec
import numpy as np

from nextpick.serving.online.gain import GainMonitor
from nextpick.serving.online.network import RankingNetwork

WARM_UP_CASE_COUNT = 2000  # up to this many, no case is skipped; beyond, two workers' weights count equally
MAX_WEIGHT = 1e6  # far above any trained magnitude, and low enough that no score or gradient overflows


class ExportedWeights(msgspec.Struct, forbid_unknown_fields=True):
    weights: bytes  # float32
    case_count: Annotated[int, msgspec.Meta(ge=0)]
    is_active: bool
    version: Literal[1] = 1  # of the features and the network's layout


class RankerModel:
    def __init__(self) -> None:
        self.network, self.gain = RankingNetwork(), GainMonitor()
        self.case_count = self._exported_case_count = 0

    @property
    def is_warming_up(self) -> bool:
        return self.case_count < WARM_UP_CASE_COUNT

    @property
    def needs_current_counts(self) -> bool:
        return self.gain.is_active or self.is_warming_up

    def export_weights(self) -> bytes | None:
        """Return the input of another model's `merge_weights`, or None if nothing was learned since the last call."""
        if self.case_count == self._exported_case_count:
            return None
        self._exported_case_count = self.case_count
        exported = ExportedWeights(self.network.weights.tobytes(), self.case_count, self.gain.is_active)
        return msgspec.msgpack.encode(exported)

    def merge_weights(self, data: bytes) -> None:
        """Average in the weights in `data`, or adopt them if this model is untrained. Raise ValueError if invalid."""
        exported = msgspec.msgpack.decode(data, type=ExportedWeights)
        other_weights = np.frombuffer(exported.weights, np.float32).reshape(self.network.weights.shape)
        if not (np.abs(other_weights) <= MAX_WEIGHT).all():
            raise ValueError(f"The ranker's weights are not all finite and within ±{MAX_WEIGHT:g}.")
        own_count, other_count = min(self.case_count, WARM_UP_CASE_COUNT), min(exported.case_count, WARM_UP_CASE_COUNT)
        self.network.blend_weights(other_weights, other_count / max(1, own_count + other_count))
        if not self.gain.has_evidence:
            self.gain.is_active = exported.is_active
        adopted_count = max(0, other_count - own_count)
        self.case_count += adopted_count
        self._exported_case_count += adopted_count
