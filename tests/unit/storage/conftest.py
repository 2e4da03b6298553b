import pytest

from nextpick.storage.history import History
from nextpick.storage.object_store import ObjectStore


@pytest.fixture
def store(tmp_path):
    return ObjectStore(str(tmp_path / "store"))


@pytest.fixture
def history(store):
    return History(store)
