"""The JSON Schemas in docs/schemas, and a recommendation record to test them with."""

import json
from pathlib import Path

import jsonschema

SCHEMA_DIRECTORY = Path(__file__).parents[2] / "docs" / "schemas"
RECOMMENDATION_WITHOUT_ID = dict.fromkeys(["session_id", "user_id", "event_id", "release"]) | {
    "feed": "other",
    "session_length": 1,
    "items": ["a"],
    "scores": [1.0],
    "model": "popular",
    "timestamp": "2027-01-02T10:00:00Z",
}


def validate_record(record, schema_name):
    jsonschema.validate(record, json.loads((SCHEMA_DIRECTORY / f"{schema_name}.json").read_text()))
