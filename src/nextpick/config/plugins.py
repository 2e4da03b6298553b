"""Imports the classes of users' models. Only training, evaluation and tuning do that; serving needs none of them."""

import sys
import traceback
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from nextpick.errors import UsageError

ENTRY_POINT_GROUP = "nextpick.models"


def get_class_path(name: str) -> str:
    """Return the `package.module:Class` that the plug-in `name` stands for."""
    if ":" in name:
        return name
    installed = entry_points(group=ENTRY_POINT_GROUP)
    if name not in installed.names:
        raise UsageError(
            f"The model {name} is not an installed entry point of the group {ENTRY_POINT_GROUP}, which has: "
            f"{', '.join(sorted(installed.names)) or 'none'}. Install its package, or name it as package.module:Class."
        )
    return installed[name].value


def import_model_class(name: str, class_path: str) -> type[Any]:
    """Import the class of the plug-in `name`, and check that it can be constructed as a model."""
    # A module beside nextpick.toml needs no installation. Coming last, it cannot shadow an installed one.
    if (working_directory := str(Path.cwd())) not in sys.path:
        sys.path.append(working_directory)
    try:
        model_class = resolve_name(class_path)
    except Exception as error:
        raise UsageError(f"Cannot import the model {name}: {_describe_import_error(error)}") from error
    if violation := _find_violation(model_class):
        raise UsageError(f"The model {name} {violation}. See docs/guides/custom-models.md.")
    return model_class


def _describe_import_error(error: Exception) -> str:
    description = f"{type(error).__name__}: {error}"
    if isinstance(error, ModuleNotFoundError):
        return f"{description}. Install it beside the trainer, or put it in the working directory."
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    return f"{description} ({frames[-1].filename}, line {frames[-1].lineno})" if frames else description


def _find_violation(model_class: Any) -> str | None:
    # The base classes are recognized by their attributes, because this package must not import torch.
    if not issubclass(type(model_class), type) or not hasattr(model_class, "family"):
        return "is not a subclass of SessionModel, HistoryModel or SequenceEncoder"
    if abstract_methods := getattr(model_class, "__abstractmethods__", ()):
        return f"does not implement {', '.join(sorted(abstract_methods))}"
    base_class: Any = next(cls for cls in reversed(model_class.__mro__) if "family" in vars(cls))
    if not isinstance(model_class.config, config_class := type(base_class.config)):
        return f"has config = {model_class.config!r}; expected an instance of {config_class.__name__} or of a subclass"
    return None
