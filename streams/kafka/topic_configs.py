"""The topic configs that nextpick depends on, and checking and correcting them on existing topics."""

import logging
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from aiokafka import AIOKafkaClient
from aiokafka.errors import IncompatibleBrokerVersion, TopicAuthorizationFailedError, for_code

from nextpick.errors import NextpickError
from nextpick.streams.kafka.aiokafka_compat import IncrementalAlterConfigsRequest, build_describe_configs_request

log = logging.getLogger(__name__)

Configs = dict[str, str]


class ConfigRequirement(NamedTuple):
    """The config `name` must be exactly, at least or at most `value`."""

    name: str
    comparison: Literal["exactly", "at least", "at most"]
    value: str | int

    def is_satisfied_by(self, actual_value: str) -> bool:
        match self.comparison:
            case "exactly":
                return actual_value == str(self.value)
            case "at least":
                return int(actual_value) >= int(self.value)
            case "at most":
                return int(actual_value) <= int(self.value)


async def enforce_configs(
    client: AIOKafkaClient, requirements: Mapping[str, Sequence[ConfigRequirement]]
) -> dict[str, str]:
    """Correct each config that violates its topic's `requirements`, and leave all other configs unchanged.

    Returns topic -> error for the topics whose configs could not be read. Raises if a correction is rejected.
    """
    try:
        response = await client.send(client.get_random_node(), build_describe_configs_request(requirements))
    except IncompatibleBrokerVersion:
        return dict.fromkeys(requirements, "the broker does not support DescribeConfigs")
    read_errors = {}
    for error_code, _, _, topic, entries in response.resources:
        if error_code:
            read_errors[topic] = for_code(error_code).__name__
            continue
        # Kafka-compatible services omit the configs that they do not implement.
        actual_configs = {name: value for name, value, *_ in entries if value is not None}
        corrections = {
            requirement.name: str(requirement.value)
            for requirement in requirements[topic]
            if requirement.name in actual_configs and not requirement.is_satisfied_by(actual_configs[requirement.name])
        }
        if corrections:
            await _alter_configs(client, topic, {name: actual_configs[name] for name in corrections}, corrections)
    return read_errors


def format_configs(configs: Configs) -> str:
    """Format `configs` as the argument of `kafka-configs.sh --add-config`."""
    return ",".join(f"{name}={value}" for name, value in configs.items())


async def _alter_configs(client: AIOKafkaClient, topic: str, actual_configs: Configs, corrections: Configs) -> None:
    try:
        response = await client.send(client.get_random_node(), IncrementalAlterConfigsRequest(topic, corrections))
    except IncompatibleBrokerVersion:
        reason = "the broker does not support IncrementalAlterConfigs"
    else:
        [(error_code, error_message, _, _)] = response.resources
        if not error_code:
            log.info("Changed %s from %s to %s", topic, format_configs(actual_configs), format_configs(corrections))
            return
        reason = f"{for_code(error_code).__name__}: {error_message}"
        if error_code == TopicAuthorizationFailedError.errno:
            reason = "this user lacks the AlterConfigs ACL"
    raise NextpickError(
        f"Topic {topic} has {format_configs(actual_configs)}; expected {format_configs(corrections)}. "
        f"It could not be changed: {reason.rstrip('.')}. Change it as an administrator: kafka-configs.sh "
        f"--bootstrap-server HOST:PORT --alter --topic {topic} --add-config {format_configs(corrections)}"
    )
