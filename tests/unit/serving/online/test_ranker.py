import random
from itertools import batched, count

import msgspec
import numpy as np
import pytest

from nextpick.serving.online.candidates import CANDIDATE_COUNT
from nextpick.serving.online.features import FEATURE_COUNT, Candidates
from nextpick.serving.online.gain import GainMonitor
from nextpick.serving.online.model import WARM_UP_CASE_COUNT, ExportedWeights, RankerModel
from nextpick.serving.online.network import RankingNetwork
from tests.support.serving import StreamHarness, View, parse_item_numbers
from tests.support.synthetic_events import ITEM_COUNT, START_TIME, build_item_metadata

SHIFTED_STEP = ITEM_COUNT // 2 - 1
_session_numbers = count()


def send_sessions(stream, paths, user_id=None, interval_seconds=0):
    """Send each of `paths` as a session, 20 interleaved sessions every `interval_seconds`."""
    for index, group in enumerate(batched(paths, 20, strict=False)):
        session_ids = [f"session-{next(_session_numbers)}" for _ in group]
        for step, items in enumerate(zip(*group, strict=True), index * interval_seconds):
            views = (View(each, item, step, user_id=user_id) for each, item in zip(session_ids, items, strict=True))
            stream.send_views(*views)


def generate_paths(step, session_count=300):
    starts = random.Random(0).choices(range(ITEM_COUNT), k=session_count)
    return [[(start + n * step) % ITEM_COUNT for n in range(4)] for start in starts]


def read_next_items(stream, item):
    return stream.send_views(View(f"session-{next(_session_numbers)}", item))[0].items


@pytest.fixture
def shifted_stream(ascending_release):
    """The release predicts n + 1, and the traffic has moved to n + SHIFTED_STEP."""
    stream = StreamHarness(ascending_release, count=5)
    send_sessions(stream, generate_paths(SHIFTED_STEP))
    return stream


def test_shifted_transition_ranks_first_without_retraining(shifted_stream):
    assert read_next_items(shifted_stream, 3)[0] == f"item-{3 + SHIFTED_STEP}"
    assert shifted_stream.request_items(3)[0] == f"item-{3 + SHIFTED_STEP}"


def test_release_lists_are_unchanged_while_the_ranker_adds_nothing(ascending_release):
    streams = [StreamHarness(ascending_release, online_ranker=is_on) for is_on in (True, False)]
    for stream in streams:
        send_sessions(stream, generate_paths(step=1))
    assert streams[0].router.ranker_model.case_count > 500
    assert read_next_items(streams[0], 3) == read_next_items(streams[1], 3)


def test_ranker_stops_when_the_release_is_right_again(shifted_stream):
    send_sessions(shifted_stream, generate_paths(step=1, session_count=3000), interval_seconds=4)
    assert not shifted_stream.router.ranker_model.gain.is_active


def test_untrained_items_are_recommended_after_each_other(shifted_stream):
    send_sessions(shifted_stream, [["launch", "accessory"]] * 10)
    [record] = shifted_stream.send_views(View("reader", "launch"))
    assert (record.items[0], record.model) == ("item-accessory", "online")
    assert "item-launch" not in record.items


@pytest.mark.parametrize("earlier_session_count", [0, 3000])
def test_three_visitors_introduce_a_new_item_while_the_ranker_is_inactive(ascending_release, earlier_session_count):
    stream = StreamHarness(ascending_release)
    send_sessions(stream, generate_paths(step=1, session_count=earlier_session_count))
    send_sessions(stream, [[3, "launch", 40]] * 3)
    assert not stream.router.ranker_model.gain.is_active
    assert {"item-4", "item-launch"} <= set(stream.request_items(3, count=20))
    assert "item-40" in stream.request_items("launch", count=20)
    assert "item-launch" not in stream.request_items(10, count=20)


def test_one_user_cannot_displace_what_a_few_visitors_chose(shifted_stream):
    successors = {3 + SHIFTED_STEP, 10, 15, 20, 25}
    send_sessions(shifted_stream, [[3, item] for item in successors] * 4)
    send_sessions(shifted_stream, [[3, "spam"], [3, 50]] * 100, user_id="bot")
    assert set(parse_item_numbers(read_next_items(shifted_stream, 3))) == successors


def test_sold_out_successor_is_not_recommended(shifted_stream):
    shifted_stream.catalogue.withdraw_item(f"item-{3 + SHIFTED_STEP}")
    item_ids = read_next_items(shifted_stream, 3)
    assert len(item_ids) == 5 and f"item-{3 + SHIFTED_STEP}" not in item_ids


def test_new_item_needs_a_catalogue_entry_where_there_is_a_catalogue(shifted_stream):
    shifted_stream.describe_all_items()
    send_sessions(shifted_stream, [[3, "launch"]] * 40)
    assert "item-launch" not in read_next_items(shifted_stream, 3)
    shifted_stream.catalogue.put_item(build_item_metadata(4) | {"item_id": "item-launch"})
    shifted_stream.match_new_items()
    lists = [read_next_items(shifted_stream, 3) for _ in range(30)]  # some of which explore
    assert all(item_ids.count("item-launch") == 1 for item_ids in lists)


def test_disliked_successor_is_not_recommended(shifted_stream):
    views = View("critic", 3 + SHIFTED_STEP, event_type="dislike"), View("critic", 3, seconds=1)
    assert f"item-{3 + SHIFTED_STEP}" not in shifted_stream.send_views(*views)[-1].items


@pytest.mark.parametrize("length", [1, 20, 21, 200])
def test_list_of_any_length_has_each_item_once(shifted_stream, length):
    numbers = parse_item_numbers(shifted_stream.request_items(3, count=length))
    assert numbers[0] == 3 + SHIFTED_STEP
    assert len(set(numbers) - {3}) == len(numbers) == min(length, ITEM_COUNT - 1)


def test_pins_and_caps_apply_to_the_ranker(shifted_stream):
    shifted_stream.describe_all_items()
    item_ids = shifted_stream.request_items(3, count=4, pins=["item-9"], at_most={"price": 1})
    assert item_ids[:2] == ["item-9", f"item-{3 + SHIFTED_STEP}"]


def test_empty_session_gets_trending_items(shifted_stream):
    send_sessions(shifted_stream, [[7]] * 100)
    assert shifted_stream.request_items()[0] == "item-7"


def test_learning_outlives_a_swap(shifted_stream, descending_release):
    shifted_stream.install_releases(shifted_stream.load_release(descending_release))
    assert read_next_items(shifted_stream, 3)[0] == f"item-{3 + SHIFTED_STEP}"


@pytest.mark.parametrize(("delay_seconds", "is_seeded"), [(120, True), (-3600, False), (24 * 3600, False)])
def test_empty_counts_start_from_training_data_that_the_stream_continues(ascending_release, delay_seconds, is_seeded):
    stream = StreamHarness(ascending_release)
    stream.send_views(View("first", 3, ascending_release.manifest.data.end_time - START_TIME + delay_seconds))
    successors = stream.counts.tables.successors[stream.counts.slots["item-3"]]
    assert ("item-4" in [stream.counts.item_ids[slot] for slot in successors if slot > 0]) == is_seeded
    assert stream.counts.get_ranking() == [("item-3", 1)]


def test_untrained_model_adopts_exported_weights(shifted_stream):
    trained, model = shifted_stream.router.ranker_model, RankerModel()
    model.merge_weights(trained.export_weights())
    assert model.gain.is_active
    np.testing.assert_allclose(model.network.weights, trained.network.weights, atol=1e-6)
    assert model.export_weights() is trained.export_weights() is None


def test_weights_that_are_not_finite_are_rejected(shifted_stream):
    trained = shifted_stream.router.ranker_model
    trained.network.weights[1, 1] = np.nan
    with pytest.raises(ValueError, match="not all finite"):
        RankerModel().merge_weights(trained.export_weights())


def test_weights_that_would_overflow_are_rejected():
    weights = np.full_like(RankingNetwork().weights, 1e38)
    with pytest.raises(ValueError, match="within"):
        RankerModel().merge_weights(msgspec.msgpack.encode(ExportedWeights(weights.tobytes(), 1, True)))


def test_weights_with_a_deeply_nested_field_are_rejected():
    with pytest.raises(ValueError, match="unknown field"):
        RankerModel().merge_weights(b"\x81\xa1x" + b"\x91" * 30_000 + b"\x00")


def test_largest_foreign_case_count_does_not_break_the_export():
    model = RankerModel()
    model.merge_weights(msgspec.msgpack.encode(ExportedWeights(model.network.weights.tobytes(), 2**64 - 1, True)))
    model.case_count += 1
    assert msgspec.msgpack.decode(model.export_weights(), type=ExportedWeights).case_count == WARM_UP_CASE_COUNT + 1


def test_ranker_keeps_learning_from_a_few_users(ascending_release):
    stream, case_counts = StreamHarness(ascending_release), []
    for day in range(3):
        for number in range(30):
            views = (View(f"{day}-{number}", item, day * 86_400 + item, user_id="regular") for item in (1, 2))
            stream.send_views(*views)
        case_counts.append(stream.router.ranker_model.case_count)
    assert case_counts[-1] > case_counts[0]


def test_gradient_matches_finite_differences():
    generator, network, targets = np.random.default_rng(0), RankingNetwork(), np.array([0, 5, 9])
    keys = np.tile(np.arange(CANDIDATE_COUNT) < 50, (3, 1)).astype(np.int32)
    candidates = Candidates(keys, generator.random((3, FEATURE_COUNT, CANDIDATE_COUNT)))
    network.weights[1:, -1] = generator.normal(0, 0.3, len(network.weights) - 1)
    weights, direction = network.weights.copy(), generator.normal(0, 1e-4, network.weights.shape)
    expected_change = (network.compute_gradient(candidates, targets) * direction).sum()

    def compute_loss(other_weights):
        network.blend_weights(other_weights, 1)
        scores = network.score_candidates(candidates)
        return np.mean(np.logaddexp.reduce(scores, axis=1) - scores[np.arange(3), targets])

    change = (compute_loss(weights + direction) - compute_loss(weights - direction)) / 2
    assert change == pytest.approx(expected_change, rel=0.02)


def test_ranker_that_is_only_as_good_is_rarely_active():
    generator, monitor, states = np.random.default_rng(0), GainMonitor(), []
    for _ in range(3000):
        monitor.record_cases(*generator.integers(0, 4, (2, 16)))
        states.append(monitor.is_active)
    assert np.mean(states) < 0.02
