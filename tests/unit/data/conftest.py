import pytest

from nextpick.data.event_files import EventFile
from nextpick.data.tables import ReadOptions


@pytest.fixture
def make_event_file(tmp_path):
    def make_event_file(content, mapping=None, columns=(), **options):
        path = tmp_path / "log"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return EventFile(path, mapping or {}, columns, options=ReadOptions(**options))

    return make_event_file
