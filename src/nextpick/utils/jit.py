"""Numba compilation for loops that NumPy cannot express."""

from collections.abc import Callable
from numbers import Number
from types import FunctionType
from typing import Any
from zlib import crc32

import numba
from numba import types


def readonly_array(dtype: Any, dimensions: int = 2) -> Any:
    """Return the Numba type of a contiguous read-only array, which may be a view of a release's bytes."""
    return types.Array(dtype, dimensions, "C", readonly=True)


def compile_eagerly[Function: Callable[..., Any]](*signatures: tuple[Any, ...]) -> Callable[[Function], Function]:
    """Compile for exactly these `signatures` at import, so that no request waits for it. The result holds the GIL."""

    def compile_function(function: Function) -> Function:
        # Numba checks only the function's own file, so the name of its cache must cover what it imports.
        function.__qualname__ += f"_{_hash_dependencies(function):08x}"
        options = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy"}
        try:
            return numba.njit(list(signatures), cache=True, **options)(function)
        except RuntimeError:  # no cache directory is writable, so every start compiles
            return numba.njit(list(signatures), **options)(function)

    return compile_function


def _hash_dependencies(function: Callable[..., Any]) -> int:
    """Hash the code of `function`, and the constants and compiled functions that are built into it."""
    values = map(function.__globals__.get, function.__code__.co_names)
    dependencies = [getattr(value, "py_func", value) for value in values]
    names = [getattr(each, "__qualname__", each) for each in dependencies if isinstance(each, Number | FunctionType)]
    constants = [each for each in function.__code__.co_consts if isinstance(each, Number)]
    return crc32(function.__code__.co_code + repr((names, constants)).encode())
