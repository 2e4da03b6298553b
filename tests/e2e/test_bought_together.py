"""The feed `bought_together` in a worker."""

from tests.support.http_api import get_recommendations
from tests.support.synthetic_events import START_TIME
from tests.support.synthetic_orders import FEED, train_cart_release


def test_stream_and_session_request_read_the_cart(deployment, save_releases):
    (deployment.directory / "nextpick.toml").write_text(f"[feeds.{FEED}]\n")
    save_releases(deployment.store, train_cart_release())
    worker = deployment.start_worker()
    events = ("add_to_cart", "item-phone0"), ("view", "item-phone1")
    deployment.send_events(
        [
            {"session_id": "s", "item_id": item_id, "event_type": event_type, "timestamp": START_TIME + index}
            for index, (event_type, item_id) in enumerate(events)
        ]
    )
    _, record = deployment.read_recommendations(deployment.create_consumer(f"recommendations.{FEED}"), 2)
    response = get_recommendations(worker, session_id="s", feed=FEED)
    assert {*record["items"][:2]} == {*response["items"][:2]} == {"item-case0", "item-charger0"}
