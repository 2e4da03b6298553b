"""The manifest, which describes a release. `field(name=...)` is the stored JSON key."""

from typing import Any, Literal

from msgspec import Struct, field

from nextpick.config.feeds import Combine, Switch
from nextpick.config.model_names import get_safe_name

MANIFEST_FORMAT = 2
UNKEYED_FORMAT = 1  # Its pseudonyms have no key, and it has no revisions.
DEFAULT_COUNT = 20

# By model name, for manifests that were stored without `metadata_inputs`. New models do not belong here.
_LEGACY_METADATA_INPUTS = {"social": ("friends",), "asdae": ("attributes",)}


class DataRange(Struct, frozen=True):
    """The training data of a release. Times are in epoch seconds, or None for a file without timestamps."""

    event_count: int = field(default=0, name="events")
    start_time: float | None = field(default=None, name="start")
    end_time: float | None = field(default=None, name="end")
    history_entry: int = 0  # the newest history entry in the data, or 0 for data from a file
    erasure_count: int = field(default=0, name="erasures")  # of the erasures that had been applied to the data


class SearchPlan(Struct, frozen=True):
    """A retrieval method for the CPU, and its accuracy against exact search on the release's own sessions."""

    method: Literal["neighbours", "int8", "half", "float"]
    # For `neighbours`: the number of neighbours to retrieve for each of the session's items, newest first.
    neighbour_counts: tuple[int, ...] = field(default=(), name="depths")
    hops: tuple[int, ...] = ()  # for each further hop, the number of neighbours of each top candidate
    adds_frequent_items: bool = False  # whether every query also scores the items with the highest mean score
    count: int = DEFAULT_COUNT  # the list length at which the plan was measured
    min_score: float | None = field(default=None, name="floor")  # A list that ends lower falls back to brute force.
    exact: bool = False  # whether an upper bound on each item's score then finds the items that the hops missed
    overlap: float = 1
    recall_change: float = 0


class ComponentSpec(Struct, kw_only=True):
    """One model, or recurrent models that share an item embedding table."""

    models: list[str]
    weight: float = 1
    # In a weighted feed, False if it only scores the candidates of the other components, and searches for none.
    retrieves: bool = True
    # By `exclude` setting, the plans that met the accuracy threshold: neighbour indexes by `count`, then brute force.
    search_plans: dict[str, list[SearchPlan]] = field(default_factory=dict, name="search")
    rating_range: tuple[float, float] | None = field(default=None, name="limits")  # None unless scores are ratings
    positive_from: float = 0  # Items with a lower rating are left out of the model's input.
    # The `UserHistoryBatch` fields from which the model can recommend to a user who has no history.
    metadata_inputs: list[str] = []
    # The name of a plug-in's table with a row for each user, so that erasure needs none of its code.
    user_embeddings: str | None = None

    @property
    def name(self) -> str:
        return "+".join(self.models)

    @property
    def directory(self) -> str:
        return get_safe_name(self.name)


class Manifest(Struct, kw_only=True):
    format: int = MANIFEST_FORMAT
    id: str
    feed: str
    components: list[ComponentSpec] = field(name="parts")
    combine: Combine = "weighted"
    switch_on: Switch = "session_length"
    switch_at: int = 0
    params: dict[str, dict[str, Any]] = {}  # by model name, the hyperparameters that its feed set
    data: DataRange = DataRange()
    parent_id: str | None = field(default=None, name="parent")  # the release that this one was warm-started from
    root_id: str | None = field(default=None, name="origin")  # the ancestor that was trained from scratch
    metrics: dict[str, float] = {}
    checksums: dict[str, str] = {}  # SHA-256, by path
    user_key_id: str = ""  # identifies the key of its pseudonyms; empty if it has none, or they are unkeyed
    omits_user_rows: bool = False  # Its models can use user rows, but no worker served its feed.
    scrubbed_erasure_count: int = 0  # The users of this many erasures have no rows in it.
    revision: int = 0
    revision_directory: str = ""
    revised_files: list[str] = []  # These are in `revision_directory`.

    @property
    def models(self) -> list[str]:
        return [name for component in self.components for name in component.models]

    @property
    def predicts_ratings(self) -> bool:
        return all(component.rating_range for component in self.components)


def migrate_manifest(manifest: Manifest) -> Manifest:
    """Fill in the fields that `manifest` was stored without, in place, and return it."""
    for component in manifest.components:
        component.metadata_inputs = component.metadata_inputs or list(_LEGACY_METADATA_INPUTS.get(component.name, ()))
    return manifest
