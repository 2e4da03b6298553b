import pytest

from nextpick.errors import NextpickError
from tests.support.deployment import Deployment
from tests.support.event_history import read_stored_item_ids
from tests.support.history_sink import copy_events, create_events_topic, get_item_ids


async def test_second_prefix_is_rejected_until_set_prefix(deployment, tmp_path):
    create_events_topic(deployment)
    deployment.send_events([{"session_id": "s", "item_id": "a"}])
    await copy_events(deployment)
    with Deployment(deployment.brokers, tmp_path, deployment.store) as renamed:
        create_events_topic(renamed)
        renamed.send_events([{"session_id": "s", "item_id": "b"}])
        with pytest.raises(NextpickError, match=f"belongs to the prefix {deployment.prefix}"):
            await copy_events(renamed)
        assert read_stored_item_ids(deployment.store) == ["a"]
        renamed.run_command("history", "set-prefix", renamed.prefix)
        assert get_item_ids(await copy_events(renamed)) == ["a", "b"]
