"""When an HTTP request uses a stored session, and when that session has expired."""

import time

from tests.support.deployment import read_metric, wait_until
from tests.support.http_api import get_recommendations


def send_event(deployment, session_id, clock_offset_seconds):
    timestamp_ms = int((time.time() + clock_offset_seconds) * 1000)
    deployment.send_events([{"session_id": session_id, "item_id": "item-3"}], timestamp=timestamp_ms)


def wait_for_checkpoint(changelog, session_id):
    wait_until(lambda: any(session_id.encode() in record.key() for record in changelog.consume(100, 0.05)))


def get_session_length(worker, session_id):
    return get_recommendations(worker, session_id=session_id)["session_length"]


def test_session_is_used_despite_producer_clock_offset(deployment):
    worker, changelog = deployment.start_worker(), deployment.create_consumer("sessions")
    # The offsets ascend, since a partition's stream time never decreases.
    for offset_minutes in -3 * 24 * 60, -31, 0, 31:
        session_id = f"offset{offset_minutes}"
        send_event(deployment, session_id, 60 * offset_minutes)
        wait_for_checkpoint(changelog, session_id)
        assert get_session_length(worker, session_id) == 1, session_id


def test_restart_does_not_expire_session_from_late_clock(deployment):
    worker = deployment.start_worker()
    send_event(deployment, "late", -31 * 60)
    wait_for_checkpoint(deployment.create_consumer("sessions"), "late")
    worker.stop()
    assert get_session_length(deployment.start_worker(), "late") == 1


def test_session_expires_without_traffic_and_stays_expired_after_restart(deployment):
    flags = "--session-timeout", "2s"
    worker = deployment.start_worker(*flags)
    send_event(deployment, "idle", -31 * 60)
    wait_for_checkpoint(deployment.create_consumer("sessions"), "idle")
    wait_until(lambda: get_session_length(worker, "idle") == 0)
    worker.stop()
    worker = deployment.start_worker(*flags)
    assert (get_session_length(worker, "idle"), read_metric(worker, "sessions")) == (0, 1)
