import pytest

from tests.support.disk_harness import DiskHarness


@pytest.fixture
def state_root(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def start_worker(state_root):
    """Return a function that starts a worker. By default, all share one directory and one changelog."""
    shared_changelog, workers = [], []

    def start_worker(root=state_root, changelog=shared_changelog, **options):
        workers.append(DiskHarness(root, changelog, **options))
        return workers[-1]

    yield start_worker
    for worker in workers:
        worker.stop()


@pytest.fixture
async def worker(start_worker):
    """A worker that caches one session, and has written the sessions a, b and c, of one event each, to disk."""
    worker = start_worker()
    for session_id in "abc":
        await worker.send_event(session_id)
    worker.flush_database()
    return worker
