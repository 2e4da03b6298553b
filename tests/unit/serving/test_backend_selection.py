"""The `device` setting on a machine where CUDA does not work."""

import pytest

from nextpick.errors import NextpickError
from nextpick.serving import runtime


@pytest.fixture(autouse=True)
def unavailable_cuda(monkeypatch):
    monkeypatch.setattr(runtime, "_find_cuda_error", lambda: "no driver")


def test_auto_falls_back_to_the_cpu():
    assert runtime.select_backend("auto") == runtime.CPU


def test_cuda_never_falls_back():
    with pytest.raises(NextpickError, match="no driver"):
        runtime.select_backend("cuda")
