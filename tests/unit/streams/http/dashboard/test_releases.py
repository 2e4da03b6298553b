import shutil

from nextpick.releases.rollouts import ReleaseStatus, RolloutLog
from nextpick.storage.object_store import ObjectStore
from nextpick.streams.http.dashboard.releases import RolloutSummarizer


def register_release(store_directory, release_id):
    rollout_log = RolloutLog(ObjectStore(str(store_directory)), "next")
    rollout_log.update_state(lambda state: state.releases.update({release_id: ReleaseStatus("stored", "trained")}))


def test_summary_follows_restored_store(tmp_path):
    store_directory, backup_directory = tmp_path / "store", tmp_path / "backup"
    register_release(store_directory, "first")
    shutil.copytree(store_directory, backup_directory)
    register_release(store_directory, "lost")
    summarizer = RolloutSummarizer(ObjectStore(str(store_directory)), "next")
    assert [change.release_id for change in summarizer.read_summary().changes] == ["lost", "first"]
    shutil.rmtree(store_directory)
    backup_directory.rename(store_directory)
    register_release(store_directory, "replacement")
    assert [change.release_id for change in summarizer.read_summary().changes] == ["replacement", "first"]
