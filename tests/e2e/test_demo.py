import re
import signal

import psutil
import pytest

from tests.support.deployment import Deployment
from tests.support.synthetic_events import generate_ring_events


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    """The output of one demo on the simulated shop. The demo starts its own broker."""
    with Deployment("", tmp_path_factory.mktemp("demo")) as deployment:
        return deployment.run_command("demo", "--duration", 10).stdout


def list_hit_rates(output, phase):
    """Return the percents with the ranker, without it and of popularity, for each release in `phase`."""
    rows = re.findall(rf"^{phase}.* ([\d.]+)% +([\d.]+)% +([\d.]+)%", output, re.M)
    return [tuple(map(float, row)) for row in rows]


def test_every_event_is_answered(output):
    assert re.search(r"([\d,]+) of \1 events answered", output)


def test_first_release_beats_popularity(output):
    published_rate, _, popularity_rate = list_hit_rates(output, "old tastes")[0]
    assert published_rate > 2 * popularity_rate


def test_ranker_compensates_for_stale_release(output):
    published_rate, release_rate, popularity_rate = list_hit_rates(output, "new tastes")[0]
    assert published_rate > 2 * release_rate
    assert published_rate > popularity_rate


def test_retrained_release_passes_its_canary(output):
    release_rates = [rate for _, rate, _ in list_hit_rates(output, "new tastes")]
    assert max(release_rates) > 2 * release_rates[0]
    assert re.search(r"Release (\S+) is canary.*Release \1 is live", output, re.S)


@pytest.mark.parametrize("name", ["product", "cart", "popularity", "nextpick"])
def test_report_has_revenue_for_each_placement_and_variant(output, name):
    assert re.search(rf"^{name} .*% +[1-9][\d,]*\.\d\d", output.partition("nextpick report")[2], re.M)


def test_interrupted_replay_prints_summary_and_stops_children(deployment, tmp_path):
    generate_ring_events(1, session_count=1500, has_timestamps=True).write_csv(tmp_path / "log.csv")
    demo = deployment.start_command("demo", "--events", tmp_path / "log.csv")
    demo.wait_for_output("clicked item-", 200)
    children = psutil.Process(demo.process.pid).children(recursive=True)
    demo.process.send_signal(signal.SIGINT)
    assert demo.process.wait(30) == 0
    assert "Summary" in demo.read_output()
    assert len(children) >= 3
    assert not [child for child in children if child.is_running()]
