"""Model updates end to end: real commands, a real worker, Apache Kafka, and both types of store."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from nextpick.features.pseudonyms import hash_user_id
from nextpick.recommender import Recommender
from nextpick.releases.artifacts import Release
from nextpick.releases.rollouts import RolloutLog
from nextpick.storage.erasures import ErasureLog
from nextpick.storage.object_store import ObjectStore
from nextpick.storage.pseudonym_key import KEY_PATH
from tests.support.deployment import Deployment, read_metric, wait_until
from tests.support.load import generate_traffic, run_load
from tests.support.releases import promote_release, save_releases
from tests.support.serving import recommend_from_scratch
from tests.support.stored_users import find_files_with_pseudonym
from tests.support.synthetic_events import (
    ITEM_COUNT,
    START_TIME,
    build_item_metadata,
    generate_ring_events,
    generate_taste_events,
    get_taste,
    make_interaction,
)


def is_serving(worker, role, release_id):
    return bool(read_metric(worker, f'release{{feed="next",release="{release_id}",role="{role}"}}'))


def generate_ring_traffic(step):
    sessions = [[f"item-{(first + n * step) % ITEM_COUNT}" for n in range(4)] for first in range(ITEM_COUNT)]
    return generate_traffic(sessions, 50)


def get_release_status(deployment, release_id):
    return next(release for release in deployment.list_releases() if release["id"] == release_id)


def import_events(deployment, events):
    events.write_parquet(path := deployment.directory / "events.parquet")
    deployment.run_command("import", path)


def test_open_session_continues_through_promotion_and_rollback(
    brokers, tmp_path, store_url, ascending_release, descending_release
):
    with Deployment(brokers, tmp_path, store_url) as deployment:
        worker, consumer, interactions = deployment.start_worker(), deployment.create_consumer(), []
        save_releases(store_url, ascending_release, descending_release)
        for command, release in (
            (["list"], ascending_release),
            (["promote", descending_release.manifest.id], descending_release),
            (["rollback"], ascending_release),
        ):
            deployment.run_command("releases", *command)
            wait_until(lambda release=release: is_serving(worker, "live", release.manifest.id))
            interactions.append(make_interaction(item_id := f"item-{len(interactions)}", START_TIME))
            deployment.send_events([{"session_id": "s", "item_id": item_id, "timestamp": START_TIME}])
            [record] = deployment.read_recommendations(consumer, 1)
            assert (record["release"], record["session_length"]) == (release.manifest.id, len(interactions))
            assert record["items"] == recommend_from_scratch(release, interactions)
        assert [release["state"] for release in deployment.list_releases()] == ["live", "rolled_back"]


def test_previous_release_serves_while_the_live_one_cannot_be_loaded(deployment, ascending_release, descending_release):
    rollout_log = save_releases(deployment.store, ascending_release, descending_release)
    previous_id, new_id = ascending_release.manifest.id, descending_release.manifest.id
    worker, consumer = deployment.start_worker(), deployment.create_consumer()

    def get_serving_release_id():
        deployment.send_events([{"session_id": "s", "item_id": "item-1"}])
        return deployment.read_recommendations(consumer, 1)[0]["release"]

    graph_path = Path(deployment.store, "feeds/next/releases", new_id, "gru/step.onnx")
    graph_path.write_bytes(b"corrupt")
    assert "checksum" in deployment.run_command("releases", "promote", new_id, exit_code=1).stderr
    promote_release(rollout_log, new_id, "corrupted after its verification")
    wait_until(
        lambda: read_metric(worker, "release_load_failures_total") and not read_metric(worker, "releases_in_step")
    )
    assert get_serving_release_id() == previous_id
    assert is_serving(deployment.start_worker(), "live", previous_id)

    shutil.move(deployment.store, moved_store := f"{deployment.store}-moved")
    wait_until(lambda: read_metric(worker, "store_failures_total"))
    assert get_serving_release_id() == previous_id

    shutil.move(moved_store, deployment.store)
    graph_path.write_bytes(descending_release.files["gru/step.onnx"])
    wait_until(lambda: is_serving(worker, "live", new_id) and read_metric(worker, "releases_in_step"))


def test_worse_release_is_rolled_back_as_canary_but_not_as_shadow(deployment, ascending_release, descending_release):
    worse_id = descending_release.manifest.id
    save_releases(deployment.store, ascending_release, descending_release)
    worker = deployment.start_worker("--count", 1, "--shadow-percent", 100)
    deployment.run_command("releases", "shadow", worse_id)
    wait_until(lambda: is_serving(worker, "shadow", worse_id))
    trainer = deployment.start_command("train", "--every", "1s", "--models", "next", "--gate-sessions", 10**6)
    trainer.wait_for_output("Skipped this round")
    events = generate_ring_traffic(1)
    trace = run_load(deployment, events, 400, 3)
    assert {received.record.release for received in trace.received} == {ascending_release.manifest.id}
    assert wait_until(lambda: get_release_status(deployment, worse_id)["metrics"])["shadow_hit_rate"] < 0.2
    assert get_release_status(deployment, worse_id)["state"] == "shadow"

    deployment.run_command("releases", "canary", worse_id, "--percent", 50)
    wait_until(lambda: is_serving(worker, "canary", worse_id))
    run_load(deployment, events, 1000, 3)
    wait_until(lambda: not is_serving(worker, "canary", worse_id))
    live, rolled_back = deployment.list_releases()
    assert (live["state"], rolled_back["state"]) == ("live", "rolled_back")
    assert "significantly worse" in rolled_back["reason"]
    assert live["metrics"]["online_hit_rate"] > 0.9


def test_second_release_goes_live_through_gate_and_canary(deployment):
    import_events(deployment, generate_ring_events(1, has_timestamps=True))
    first_id = deployment.run_command("train", "--models", "gru").stdout.strip()
    assert get_release_status(deployment, first_id)["state"] == "live"
    deployment.start_worker("--count", 2)
    events = generate_ring_traffic(5)
    deployment.send_events(next(events) for _ in range(2000))
    with ThreadPoolExecutor() as pool:
        command = "train", "--models", "gru", "--canary-percent", 50, "--canary-time", "8s"
        training = pool.submit(deployment.run_command, *command)
        rollout_log = RolloutLog(ObjectStore(deployment.store), "next")
        wait_until(lambda: rollout_log.read_state().canary or training.done(), 300)
        trace = run_load(deployment, events, 400, 60, should_continue=lambda: not training.done())
    second = get_release_status(deployment, training.result().stdout.strip())
    assert second["state"] == "live"
    assert second["metrics"]["online_hit_rate"] > 0.9
    assert trace.count_violations()["unanswered"] == 0


def test_configured_feed_trains_on_the_items_topic_and_reports_omitted_models(deployment):
    (deployment.directory / "nextpick.toml").write_text('[feeds.mine]\nmodels = ["content", "social"]')
    import_events(deployment, generate_taste_events())
    deployment.run_command("topics")
    deployment.send_items({f"item-{number}": build_item_metadata(number) for number in range(ITEM_COUNT + 1)})
    release_id = deployment.run_command("train", "--models", "mine").stdout.strip()
    [release] = json.loads(deployment.run_command("releases", "list", "--feed", "mine", "--json").stdout)
    assert (release["id"], release["state"]) == (release_id, "live")
    assert "social needs friends" in release["reason"]
    response = Recommender.load(deployment.store, "mine").recommend(["item-31"], count=ITEM_COUNT + 1)
    assert (response.model, get_taste(response.items[0])) == ("content", 3)
    assert f"item-{ITEM_COUNT}" in response.items


def test_skipped_round_scrubs_every_release_of_an_untrained_feed(deployment, for_you_release):
    copies = [
        Release(msgspec.structs.replace(for_you_release.manifest, id=release_id), for_you_release.files)
        for release_id in ("previous", "live", "canary", "stored")
    ]
    rollout_log = save_releases(deployment.store, *copies)
    promote_release(rollout_log, "live", "")
    rollout_log.update_state(lambda state: state.start_canary("canary", 10))
    pseudonym = hash_user_id("user-2", rollout_log.store.read_file(KEY_PATH))
    assert len(find_files_with_pseudonym(deployment.store, pseudonym)) == 4
    ErasureLog(rollout_log.store).add_erasure(["user-2"])
    deployment.run_command("topics")
    assert "Skipped this round" in deployment.run_command("train", "--models", "next").stderr
    assert not find_files_with_pseudonym(deployment.store, pseudonym)
    assert (
        get_taste(Recommender.load(deployment.store, "for_you", "previous").recommend(user_id="user-3").items[0]) == 3
    )
