"""Imports Faust with its environment variables hidden."""

import os
from importlib import import_module

_VARIABLE_PREFIXES = "FAUST_", "F_", "NO_CYTHON", "DEVLOG", "TYPEXPR_DEBUG"
_MODULES = "faust.app", "faust.models", "faust.streams", "faust.transport.conductor", "faust.windows"


def import_faust() -> None:
    """Call this before importing any other module that imports Faust.

    Faust reads these variables at import time, where its `env` setting has no effect. Kubernetes sets
    `FAUST_WEB_PORT=tcp://...` for a Service named faust-web, for example, and Faust would parse it as an integer.
    """
    hidden_variables = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith(_VARIABLE_PREFIXES)}
    try:
        for module in _MODULES:
            import_module(module)
    finally:
        os.environ.update(hidden_variables)
