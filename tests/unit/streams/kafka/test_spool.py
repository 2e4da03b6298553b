import os
import stat
import time

import pytest

from nextpick.streams.kafka import spool
from nextpick.streams.kafka.spool import MAX_ORPHAN_AGE_SECONDS, SpoolFile, prune_spool

TOPIC, LABEL = "shop.impressions", "shop.impressions@1"


@pytest.fixture
def write_file(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def write_file(label, age_seconds=0):
        """Return the path of a new spool file of 10 bytes."""
        previous_paths = set(tmp_path.iterdir())
        (spool_file := SpoolFile.create(label)).append_record(b"123456789")
        spool_file.close()
        [path] = set(tmp_path.iterdir()) - previous_paths
        os.utime(path, (time.time() - age_seconds,) * 2)
        return path

    return write_file


def test_only_owner_can_read_file(write_file):
    assert stat.S_IMODE(write_file(LABEL).stat().st_mode) == 0o600


def test_oldest_files_are_dropped_beyond_size_limit(write_file, monkeypatch, caplog):
    monkeypatch.setattr(spool, "MAX_SPOOL_BYTES", 20)
    paths = [write_file(f"{TOPIC}@2", 40), *(write_file(LABEL, age_seconds) for age_seconds in (20, 30, 10))]
    prune_spool(TOPIC, LABEL)
    assert [path.exists() for path in paths] == [True, True, False, True]
    assert "Dropped the oldest 10 bytes" in caplog.text


def test_only_files_of_recreated_topic_expire(write_file):
    paths = [write_file(label, MAX_ORPHAN_AGE_SECONDS + 1) for label in (LABEL, f"{TOPIC}@2", "other.impressions@1")]
    prune_spool(TOPIC, LABEL)
    assert [path.exists() for path in paths] == [True, False, True]
