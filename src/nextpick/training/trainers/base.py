"""The interface between a candidate release and the trainers of its components."""

from typing import NamedTuple, Protocol

from nextpick.releases.artifacts import ArtifactBundle
from nextpick.releases.manifest import ComponentSpec


class ExportedComponent(NamedTuple):
    spec: ComponentSpec
    files: ArtifactBundle


class ComponentTrainer(Protocol):
    metrics: dict[str, float]

    def fit(self) -> None:
        """Train on the data outside the validation sessions."""

    def fine_tune(self) -> None:
        """Continue training with the validation sessions."""

    def export_component(self, tune_index: bool) -> ExportedComponent:
        """Export the current weights and verify them against torch. Without `tune_index`, search is exact."""
