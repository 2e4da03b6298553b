from datetime import UTC, datetime

from nextpick.demo.metrics import DemoMetrics
from nextpick.records.events import Recommendation


def build_response(event_id):
    return Recommendation("", "s", None, event_id, "next", 1, ["b"], [1], "gru", "r", datetime.now(UTC))


def test_response_to_tracked_event_has_latency():
    metrics = DemoMetrics(20)
    metrics.record_response(build_response(metrics.track_event({"item_id": "a"})["event_id"]))
    assert (len(metrics.latencies), metrics.sent_count, metrics.pending_events) == (1, 1, {})
    assert metrics.last_dashboard_time < metrics.start_time


def test_dashboard_click_is_activity_without_latency():
    metrics = DemoMetrics(20)
    metrics.record_response(build_response("dashboard-1"))
    assert metrics.latencies == []
    assert metrics.last_dashboard_time >= metrics.start_time
