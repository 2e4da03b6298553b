"""The data of the dashboard's tests, and the steps that they share."""

from contextlib import contextmanager
from urllib.parse import urlencode

from playwright.sync_api import expect

from tests.support.synthetic_events import ITEM_COUNT

TOKEN = "open?sésame:1"
MARKUP = '<img src=x onerror="document.title=1"><b class=injected>bold</b>'
LONG_TITLE = (
    "Four-season expedition shelter for three people, with an aluminium frame and two vestibules, in dark olive"
)
MARKUP_ITEM_NUMBER, LONG_TITLE_ITEM_NUMBER = 41, 51
TENT_COUNT = 30
DESKTOP_VIEWPORT, PHONE_VIEWPORT = {"width": 1280, "height": 720}, {"width": 390, "height": 844}


def build_catalogue():
    """Return the lanterns that `ascending_release` knows, and sold-out items that only a search finds."""
    titles = {number: f"Lantern {number:02}" for number in range(ITEM_COUNT)}
    titles |= {MARKUP_ITEM_NUMBER: MARKUP, LONG_TITLE_ITEM_NUMBER: LONG_TITLE}
    items = [{"item_id": f"item-{n}", "title": title, "brand": "Glow", "price": n + 0.5} for n, title in titles.items()]
    sold_out_titles = "Café crème", *["Tent"] * TENT_COUNT
    items += [{"item_id": f"sold-{n}", "title": title, "available": False} for n, title in enumerate(sold_out_titles)]
    return {item["item_id"]: item for item in items}


def build_events(session_id, *item_numbers, **fields):
    return [{"session_id": session_id, "item_id": f"item-{number}"} | fields for number in item_numbers]


def send_raw_events(deployment, *values):
    producer = deployment.create_producer(**{"message.max.bytes": 2_000_000})
    for value in values:
        producer.produce(f"{deployment.prefix}.events", value, "key")
    assert producer.flush(60) == 0


def look_up_id(page, id_type, id_value):
    page.get_by_label("Id type").select_option(id_type)
    page.get_by_label("Look up a session or user").fill(id_value)
    page.keyboard.press("Enter")


def open_session(page, deployment, session_id, *item_numbers):
    """Send a view of each of `item_numbers`, and wait until `page` shows the session."""
    deployment.send_events(build_events(session_id, *item_numbers))
    page.goto(f"{deployment.url}/#{urlencode({'session_id': session_id, 'feed': 'next'})}")
    expect(page.locator("#identity")).to_have_text(session_id)
    expect(page.locator("#interactions .chip")).to_have_count(len(item_numbers))


@contextmanager
def record_sent_events(page):
    """Yield a list of the events that `page` posts during the block."""
    events = []

    def record_event(request):
        if request.method == "POST":
            events.append(request.post_data_json)

    page.on("request", record_event)
    yield events
    page.remove_listener("request", record_event)
