"""One `Recommender` that several threads share, as in a threaded web server."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from nextpick.config.settings import Settings
from nextpick.recommender import Recommender
from nextpick.serving.catalogue.topic_catalogue import Catalogue
from nextpick.serving.pipeline import RecommendationPipeline
from tests.support.synthetic_events import build_item_metadata

CALLS = {
    "recommend": lambda recommender, number: recommender.recommend([f"item-{number}"]),
    "describe": lambda recommender, number: recommender.describe([build_item_metadata(number)]),
}


@pytest.mark.parametrize("other_method", CALLS)
def test_calls_from_several_threads_do_not_overlap(ascending_release, monkeypatch, other_method):
    recommender, active_calls, active_counts = Recommender(ascending_release, Settings(device="cpu")), [], []

    def track_calls(owner, name):
        method = getattr(owner, name)

        def call_method(*arguments, **options):
            active_calls.append(name)
            time.sleep(0.005)  # This releases the GIL, as NumPy and ONNX Runtime do.
            active_counts.append(len(active_calls))
            result = method(*arguments, **options)
            active_calls.pop()
            return result

        monkeypatch.setattr(owner, name, call_method)

    track_calls(RecommendationPipeline, "recommend_batch")
    track_calls(Catalogue, "put_items")
    calls = [CALLS["recommend"], CALLS[other_method]] * 4
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda call, number: call(recommender, number), calls, range(len(calls))))
    assert active_counts == [1] * len(calls)
