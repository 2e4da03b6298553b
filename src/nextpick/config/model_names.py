"""The syntax of model names, by which a process that lacks a plug-in's code still recognizes it as a plug-in."""

import hashlib
import re

MAX_FEED_NAME_LENGTH = 40
MAX_PLUGIN_NAME_LENGTH = 100  # so that the directory of two joint models stays below the 255 bytes of a file name

_DOTTED_IDENTIFIER = r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*"
_CLASS_PATH = re.compile(f"{_DOTTED_IDENTIFIER}:{_DOTTED_IDENTIFIER}", re.ASCII)
# The dot distinguishes an entry point from a misspelt built-in model.
_ENTRY_POINT_NAME = re.compile(r"\w[\w-]*(\.\w[\w-]*)+", re.ASCII)


def is_plugin_name(name: str) -> bool:
    """Return whether `name` has the form `package.module:Class`, or that of an entry point, `vendor.model`."""
    return len(name) <= MAX_PLUGIN_NAME_LENGTH and bool(
        _CLASS_PATH.fullmatch(name) or _ENTRY_POINT_NAME.fullmatch(name)
    )


def get_safe_name(name: str) -> str:
    """Return `name` without dots and colons, for a path or a torch module. A built-in model's name is unchanged."""
    return name.replace(".", "-").replace(":", "--")


def get_feed_name(name: str) -> str:
    """Return the name of the feed of the single model `name`, which is also valid in a topic name."""
    safe_name = get_safe_name(name).lstrip("_-")
    if 0 < len(safe_name) <= MAX_FEED_NAME_LENGTH:
        return safe_name
    digest = hashlib.sha256(name.encode()).hexdigest()[:8]
    return f"{digest}-{safe_name[len(digest) + 1 - MAX_FEED_NAME_LENGTH :]}"
