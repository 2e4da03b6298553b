"""The configuration of a feed: its models, how they are combined, and its rules."""

from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta

from nextpick.config.model_names import get_safe_name, is_plugin_name
from nextpick.config.model_specs import MODEL_SPECS, get_model_spec, list_models
from nextpick.config.rules import Rules

DEFAULT_FEED = "next"
SIMILARITY_MODEL = "itemsim"

Exclude = Literal["current", "seen", "none"]
Combine = Literal["weighted", "switching", "cascade"]
Switch = Literal["session_length", "known_user", "known_item"]
FeedName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,39}\Z")]


class Feed(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    models: tuple[str, ...] = ()
    combine: Combine = "weighted"
    weights: tuple[Annotated[float, Meta(ge=0, le=1e6)], ...] = ()  # If empty, they are fitted on validation data.
    switch_on: Switch = "session_length"
    switch_at: Annotated[int, Meta(ge=2)] = 3
    based_on: Literal["session", "user", "item", "cart"] | None = None
    exclude: Exclude | None = None
    rules: Rules = Rules()
    # By model name. Only training validates their fields, because the models' configs import torch.
    params: dict[str, dict[str, Any]] = {}

    def with_defaults(self, name: str, default_exclude: Exclude) -> Self:
        """Fill the unset fields from the built-in feed or the model called `name`, and validate the result."""
        builtin = BUILTIN_FEEDS.get(name) or Feed((name,) if name in MODEL_SPECS or is_plugin_name(name) else ())
        models = self.models or builtin.models
        # A worker cannot tell a plug-in's family, and a feed based on users gives either family its input.
        default_based_on = builtin.based_on or ("session" if set(models) <= set(list_models("sequence")) else "user")
        feed = msgspec.structs.replace(
            self,
            models=models,
            based_on=self.based_on or ("user" if self.switch_on == "known_user" else default_based_on),
            exclude=self.exclude or builtin.exclude or default_exclude,
        )
        if error := feed._find_error():
            raise ValueError(f"Feed {name} {error}")
        return msgspec.structs.replace(feed, params=feed.select_params(models))

    def select_params(self, model_names: Collection[str]) -> dict[str, dict[str, Any]]:
        """Return the params of those of `model_names` that have any."""
        return {name: values for name, values in self.params.items() if values and name in model_names}

    @property
    def ranks_by_similarity(self) -> bool:
        """Whether the feed gives up some next-item accuracy by design, so that popularity is no fair baseline."""
        return self.based_on == "item" and SIMILARITY_MODEL in self.models

    def get_components(self) -> list[tuple[str, ...]]:
        """Group the models that are trained and searched together. This imports the feed's plug-ins.

        In a weighted feed without explicit `weights`, the recurrent models share one item embedding table.
        """
        is_joint = self.combine == "weighted" and not self.weights
        joint_models = tuple(name for name in self.models if is_joint and get_model_spec(name).is_recurrent)
        return list(dict.fromkeys(joint_models if name in joint_models else (name,) for name in self.models))

    def _find_error(self) -> str | None:
        if not self.models:
            return f"has no models. Set `models`, or use the name of a built-in feed: {', '.join(BUILTIN_FEEDS)}"
        valid_names = {get_safe_name(name) for name in self.models if name in MODEL_SPECS or is_plugin_name(name)}
        if len(valid_names) < len(self.models):
            return (
                f"has the models [{', '.join(self.models)}]; expected distinct names from: {', '.join(MODEL_SPECS)}; "
                "or plug-ins, as package.module:Class or as an entry point whose name has a dot"
            )
        if other_names := [name for name in self.params if name not in self.models]:
            quoted_names = ", ".join(f'"{name}"' for name in self.models)
            return f"has params for {other_names[0]!r}, which is not one of its models; expected any of: {quoted_names}"
        if self.combine != "weighted" and len(self.models) != 2:
            return f"has combine = {self.combine!r}, which takes exactly two models; it has {len(self.models)}"
        if self.weights and (self.combine != "weighted" or len(self.weights) != len(self.models)):
            return "has weights, which require combine = 'weighted' and one weight for each model"
        if self.weights and not any(self.weights):
            return "has weights that are all 0"
        return None


BUILTIN_FEEDS = {
    DEFAULT_FEED: Feed(("gru", "carnn"), based_on="session"),
    "for_you": Feed(("als", "itemknn"), based_on="user", exclude="seen"),
    "similar": Feed(("itemsim",), based_on="item", exclude="current"),
    "bought_together": Feed(("itemprob",), based_on="cart", exclude="current"),
}
