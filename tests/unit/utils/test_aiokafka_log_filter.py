import logging

import pytest
from aiokafka import TopicPartition
from aiokafka.errors import NotLeaderForPartitionError, TopicAuthorizationFailedError

from nextpick.utils.logging import _AiokafkaRateLimitFilter


@pytest.mark.parametrize(
    ("error_type", "is_logged"), [(NotLeaderForPartitionError, False), (TopicAuthorizationFailedError, True)]
)
def test_failed_offset_request_is_logged_unless_leader_is_not_ready(error_type, is_logged):
    arguments = 1, error_type(TopicPartition("nextpick.items", 0))
    message = "Failed fetch offsets from %s: %s"
    record = logging.LogRecord("aiokafka.consumer.fetcher", logging.ERROR, "", 0, message, arguments, None)
    assert _AiokafkaRateLimitFilter().filter(record) is is_logged
