import pytest

from nextpick.errors import UsageError
from nextpick.streams.faust.app import get_group_timeouts


def test_infinite_group_timeout_is_rejected():
    with pytest.raises(UsageError, match="group_timeout is forever"):
        get_group_timeouts(float("inf"))
