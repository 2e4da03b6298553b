import pytest
from click.testing import CliRunner

from nextpick.cli.main import nextpick


@pytest.fixture
def check_topic(brokers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nextpick.toml").write_text('[mapping]\nignore = ["scroll"]')
    return lambda *arguments: CliRunner().invoke(nextpick, ["check", "--brokers", brokers, "--topic", *arguments])


def test_check_reads_newest_records_of_topic(check_topic, deployment):
    producer = deployment.create_producer()
    for value in "too old", '{"user_id": 1, "sku": 2}', '{"event_type": "scroll"}', '{"sku": 2}':
        producer.produce(deployment.prefix, value)
    assert producer.flush(60) == 0
    result = check_topic(deployment.prefix, "--map", "item_id=sku", "--max", "3")
    assert result.exit_code == 0
    assert "1 events would be read, 1 ignored, 1 refused" in result.output
    assert "partition 0, offset 3: the event has neither" in result.output


def test_check_reports_missing_topic(check_topic):
    assert "has no topic absent" in str(check_topic("absent").exception)


def test_check_compares_events_with_items_topic(check_topic, deployment):
    producer = deployment.create_producer()
    for item_id, value in ("a", "{}"), ("b", "{}"), ("b", None):
        producer.produce(f"{deployment.prefix}.items", value, item_id)
        producer.produce(deployment.prefix, f'{{"user_id": 1, "item_id": "{item_id}"}}')
    assert producer.flush(60) == 0
    assert "lacks 1 of 2 item ids" in check_topic(deployment.prefix, "--prefix", deployment.prefix).output
