"""A worker's local files, with default settings."""

from nextpick.storage.erasures import ErasureLog
from nextpick.storage.object_store import ObjectStore
from tests.support.deployment import read_metric, wait_until
from tests.support.disk_harness import list_files_containing


def test_restarted_worker_resumes_from_its_files_and_erases_user_from_them(deployment):
    def send_event(user_id):
        deployment.send_events([{"session_id": f"of-{user_id}", "user_id": user_id, "item_id": "a"}])
        return deployment.read_recommendations(consumer, 1)[0]["session_length"]

    state_directory, erased_user = deployment.directory / "nextpick-state", "Q7xWz93Kp"
    worker, consumer = deployment.start_worker(), deployment.create_consumer()
    assert [send_event("kept"), send_event(erased_user)] == [1, 1]
    wait_until(lambda: read_metric(worker, "profiles") == 2)
    worker.stop(timeout_seconds=30)
    assert list_files_containing(state_directory, erased_user)

    worker = deployment.start_worker()
    assert "Resuming from" in worker.read_output() and "rebuilt" not in worker.read_output()
    assert send_event("kept") == 2
    ErasureLog(ObjectStore(deployment.store)).add_erasure([erased_user])
    wait_until(lambda: not list_files_containing(state_directory, erased_user))
    wait_until(lambda: (read_metric(worker, "sessions"), read_metric(worker, "profiles")) == (1, 1))
