"""Random records for each of the worker's input topics, most of them invalid in some way."""

import json
import random
from math import inf, nan

import msgpack

from tests.support.synthetic_events import START_TIME

PARTITION_COUNT = 2


def generate_long_id(generator):
    """Return a legal id of 1,024 four-byte characters that compresses poorly."""
    return "".join(chr(generator.randrange(0x10000, 0x110000)) for _ in range(1024))


class RecordGenerator:
    """Generates valid records of each input topic, and replaces random parts of them with extreme values."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.offset = 0
        self.extreme_values = [
            *(None, True, 0, -1, 2**31, 2**63 - 1, 2**64 - 1, 0.5, 1e12, 1e39, -1e308, nan, inf),
            *("", "\0", "\0\0u", "N/A", "{", "[1]", "\n\u2028", "\1" * 1024, "x" * 1025, generate_long_id(self.random)),
            *([], {}, [[]], [None], [1e39], ["a", 1], {"a": {"b": 1}}, {"": 1e308}),
        ]

    def generate_record(self, topic):
        """Return the arguments of librdkafka's `produce` for one record of `topic`."""
        choose = self.random.choice
        key, value = getattr(self, f"generate_{topic}")()
        invalid_bytes = [None, b"", b"\xff\xfe", b"\0", self.random.randbytes(20), b"[" * 5000, b"\x91" * 5000]
        if self.random.random() < 0.02:
            invalid_bytes = [b"\xff" * 450_000, self.random.randbytes(950_000), b"x" * 3_000_000]
        if self.random.random() < 0.15:
            key = choose(invalid_bytes)
        if self.random.random() < 0.15:
            value = choose([*invalid_bytes, value[: self.random.randrange(len(value))]])
        timestamp = choose([0, 0, 0, 1, -1, -5, int(START_TIME), int(START_TIME) * 10**6, 2**63 - 1])
        headers = choose([[], [], [("", None)], [("reason", b"\xff")], [("large", choose(invalid_bytes))]])
        return {"key": key, "value": value, "timestamp": timestamp, "headers": headers}

    def mutate_value(self, value, probability):
        if self.random.random() < probability:
            return self.random.choice(self.extreme_values)
        if isinstance(value, dict):
            return {name: self.mutate_value(inner, probability) for name, inner in value.items()}
        return [self.mutate_value(inner, probability) for inner in value] if isinstance(value, list) else value

    def generate_id(self, prefix):
        return f"{prefix}-{self.random.randrange(30)}"

    def encode_json(self, fields):
        return json.dumps(self.mutate_value(fields, 0.1)).encode()

    def generate_events(self):
        fields = {f"{name}_id": self.generate_id(name) for name in ("item", "session", "user")}
        fields |= {"event_id": None, "event_type": "view", "timestamp": None, "rating": 3, "context": {"device": "a"}}
        return fields["session_id"], self.encode_json(fields)

    def generate_items(self):
        fields = {"available": True, "title": "a", "text": "b", "categories": ["c"], "price": 1, "vector": [1, 2]}
        return self.generate_id(self.random.choice(["item", "new"])), self.encode_json(
            fields | {"lat": 1, "brand": "d"}
        )

    def generate_users(self):
        return self.generate_id("user"), self.encode_json({"friends": [self.generate_id("user")], "age": 30})

    def generate_withdrawn(self):
        return self.generate_id("item"), b"\1"

    def generate_forwarded(self):
        self.offset += 1024
        interaction = [self.generate_id("item"), "view", START_TIME, '{"device":"a"}', None, 3.0]
        event = [*interaction[:5], self.generate_id("session"), self.generate_id("user"), 3.0]
        source_id = self.random.randrange(1000) << 32 | self.random.randrange(PARTITION_COUNT)
        if self.random.random() < 0.5:
            fields = [1, source_id, [[self.offset, START_TIME, event]], [], 0]
        else:
            update = [event, msgpack.packb(self.mutate_value(interaction, 0.1)), 1, 1, self.random.random() < 0.5]
            fields = [1, source_id, [], [[self.offset, START_TIME, update]], 0]
        return None, msgpack.packb(self.mutate_value(fields, 0.05))
