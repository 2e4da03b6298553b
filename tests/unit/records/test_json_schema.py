import json

import jsonschema
import pytest

from nextpick.records.json_schema import build_json_schemas
from tests.support.published_schemas import RECOMMENDATION_WITHOUT_ID, SCHEMA_DIRECTORY, validate_record


def test_published_schemas_are_current():
    published_schemas = {path.stem: json.loads(path.read_text()) for path in SCHEMA_DIRECTORY.iterdir()}
    assert published_schemas == build_json_schemas(), "Run: python -m nextpick.records.json_schema docs/schemas"


@pytest.mark.parametrize(
    ("schema_name", "record"),
    [
        ("event", {"item_id": 1, "session_id": None}),
        ("event", {"item_id": "", "user_id": 1}),
        ("item", {"item_id": 1, "price": "cheap"}),
        ("user", {"user_id": 1, "friends": [None]}),
        ("recommendation", RECOMMENDATION_WITHOUT_ID),
    ],
)
def test_schema_rejects_invalid_record(schema_name, record):
    with pytest.raises(jsonschema.ValidationError):
        validate_record(record, schema_name)
