"""The OpenAPI document, generated from the types that the handlers use."""

from functools import cache
from importlib.metadata import version
from typing import Any

import msgspec

from nextpick.records.events import RawEvent
from nextpick.records.impressions import Impression
from nextpick.records.item_updates import ItemChanges
from nextpick.serving.requests import RankRequest, RecommendationRequest, RecommendationResponse
from nextpick.streams.http.items import MAX_ITEMS_PER_REQUEST, BulkOptions

_Json = dict[str, Any]


class Error(msgspec.Struct):
    error: str


class Accepted(msgspec.Struct):
    accepted: int
    skipped: int = 0  # events of an array that have no item, or only placeholder ids; omitted if 0


@cache
def build_openapi_document() -> _Json:
    (request, rank_request, response, event, impression, accepted, error, changes, _), schemas = (
        msgspec.json.schema_components(
            [
                RecommendationRequest,
                RankRequest,
                RecommendationResponse,
                RawEvent,
                Impression,
                Accepted,
                Error,
                ItemChanges,
                BulkOptions,
            ],
            ref_template="#/components/schemas/{name}",
        )
    )
    parameters = [
        {"name": name, "in": "query"} | (_describe_content(schema) if name == "rules" else {"schema": schema})
        for name, schema in schemas[RecommendationRequest.__name__]["properties"].items()
    ]
    errors = {"default": {"description": "The request was rejected; `error` is the reason"} | _describe_content(error)}
    recommendations = {"200": {"description": "The recommendations"} | _describe_content(response)} | errors
    return {
        "openapi": "3.1.0",
        "info": {"title": "nextpick", "version": version("nextpick")},
        "security": [{"token": []}, {}],
        "paths": {
            "/v1/recommendations": {
                "get": {
                    "summary": "Get recommendations for a session, a user or a basket. Only `placement` writes.",
                    "parameters": parameters,
                    "responses": recommendations,
                },
                "post": _describe_post("The same as GET, with the parameters as JSON.", request, recommendations),
            },
            "/v1/rank": {
                "post": _describe_post(
                    "Order `candidates`, best first. Each is returned once.", rank_request, recommendations
                )
            },
            "/v1/events": {
                "post": _describe_post(
                    "Send one event or an array of events to Kafka.",
                    {"oneOf": [event, {"type": "array", "items": event}]},
                    {"202": {"description": "Kafka acknowledged the events"} | _describe_content(accepted)} | errors,
                )
            },
            "/v1/impressions": {
                "post": _describe_post(
                    "Report one displayed list from a recommendation topic, or an array of them.",
                    {"oneOf": [impression, {"type": "array", "items": impression}]},
                    {"202": {"description": "Kafka acknowledged them"} | _describe_content(accepted)} | errors,
                )
            },
            **_describe_item_paths(changes, schemas[BulkOptions.__name__], errors),
            "/healthz": {"get": _describe_get("The process is alive") | {"security": []}},
            "/readyz": {"get": _describe_get("The worker is serving its partitions") | {"security": []}},
            "/metrics": {"get": _describe_get("Prometheus metrics")},
        },
        "components": {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def _describe_item_paths(changes: _Json, bulk_options: _Json, errors: _Json) -> _Json:
    item = {"type": "object", "properties": {"item_id": {"type": ["string", "integer"]}}}
    items = {"type": "array", "items": item | {"required": ["item_id"]}, "maxItems": MAX_ITEMS_PER_REQUEST}
    responses = {"200": {"description": "Kafka acknowledged the changes"} | _describe_content(changes)} | errors
    options = [{"name": name, "in": "query", "schema": schema} for name, schema in bulk_options["properties"].items()]
    return {
        "/v1/items": {
            "post": _describe_post("Merge or replace items. A snapshot also withdraws all others.", items, responses)
            | {"parameters": options}
        },
        "/v1/items/{item_id}": {
            "parameters": [{"name": "item_id", "in": "path", "required": True, "schema": {"type": "string"}}],
            "get": {
                "summary": "Get the stored record of an item.",
                "responses": {"200": {"description": "The record"} | _describe_content(item)} | errors,
            },
            "patch": _describe_post("Merge fields into an item. null clears a field.", item, responses),
            "delete": {"summary": "Withdraw an item.", "responses": responses},
        },
    }


def _describe_content(schema: _Json) -> _Json:
    return {"content": {"application/json": {"schema": schema}}}


def _describe_get(summary: str) -> _Json:
    return {"summary": summary, "responses": {"200": {"description": summary}}}


def _describe_post(summary: str, body: _Json, responses: _Json) -> _Json:
    return {"summary": summary, "requestBody": _describe_content(body) | {"required": True}, "responses": responses}
