"""Confluent's schema registry client, with each failure attributed to either the record or the registry."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

import httpx2
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient, SchemaRegistryError

from nextpick.errors import NextpickError, UsageError
from nextpick.records.codec_settings import CodecSettings
from nextpick.records.events import BadEvent
from nextpick.records.framing import MAX_SCHEMA_ID, SchemaId

TIMEOUT_SECONDS = 5  # A lookup blocks the worker, whose default group_timeout is 7 s.
MAX_REFERENCE_DEPTH = 64
_NOT_FOUND_CODES = 40401, 40402, 40403  # subject, version, schema
_INVALID_REQUEST_STATUSES = HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND, HTTPStatus.UNPROCESSABLE_CONTENT


class RegistryError(NextpickError):
    """The registry request failed. The record may be valid, so it must be retried and not become a dead letter."""


class RegistryClient:
    """Lookups raise `BadEvent` if the registry is healthy and has no such schema, and otherwise `RegistryError`."""

    def __init__(self, settings: CodecSettings) -> None:
        self._url = settings.registry_url
        try:
            # The client's retries sleep, which would block the worker beyond its group timeout.
            self._client = SchemaRegistryClient({"url": self._url, "max.retries": 0})
        except ValueError:
            raise UsageError(f"registry_url is {self._url!r}; expected an http:// or https:// URL.") from None
        # No public option takes an SSLContext, which is needed to trust both ssl_ca_file and the system's CAs.
        rest_client = self._client._rest_client
        rest_client.session.close()
        rest_client.session = httpx2.Client(
            verify=settings.create_tls_context(trust_system_cas=True) if self._url.startswith("https:") else True,
            auth=(settings.registry_username, settings.registry_password) if settings.registry_username else None,
            timeout=TIMEOUT_SECONDS,
            follow_redirects=True,
        )
        weakref.finalize(self, rest_client.session.close)

    def register_schema(self, subject: str, definition: str) -> int:
        """Register the Avro schema `definition` under `subject`, and return its id."""
        with self._wrap_failures(f"subject {subject}"):
            schema_id = self._client.register_schema(subject, Schema(definition))
            if not isinstance(schema_id, int):
                raise TypeError("the response has no schema id")
        return schema_id

    def fetch_schema(self, schema_id: SchemaId, subject: str | None) -> Schema:
        """Return the schema with `schema_id`, from the context that has `subject` or else the default context."""
        with self._wrap_failures(f"schema {schema_id}"), self._detect_missing("it"):
            if not isinstance(schema_id, int):
                return _require_definition(self._client.get_schema_by_guid(str(schema_id)))
            try:
                return _require_definition(self._client.get_schema(schema_id, subject))
            except SchemaRegistryError as error:
                # Credentials may allow a lookup by id without allowing access to the topic's subject.
                if subject is None or error.http_status_code != HTTPStatus.FORBIDDEN:
                    raise
            return _require_definition(self._client.get_schema(schema_id))

    def fetch_references(self, schema: Schema) -> list[Schema]:
        """Return the transitive references of `schema`, soft-deleted ones included, each after those it uses."""
        fetched: dict[tuple[str, int], Schema] = {}

        def visit_references(parent: Schema, depth: int) -> None:
            if depth > MAX_REFERENCE_DEPTH:
                raise BadEvent(f"its references are nested more than {MAX_REFERENCE_DEPTH} levels deep")
            for reference in parent.references or ():
                if reference.subject is None or reference.version is None:
                    raise BadEvent(f"its reference {reference.name} has no subject or version")
                if (key := (reference.subject, reference.version)) not in fetched:
                    label = f"version {reference.version} of subject {reference.subject}"
                    with self._wrap_failures(label), self._detect_missing(label):
                        child = _require_definition(self._client.get_version(*key, deleted=True).schema)
                    visit_references(child, depth + 1)
                    fetched[key] = child

        visit_references(schema, 0)
        return list(fetched.values())

    @contextmanager
    def _detect_missing(self, resource: str) -> Iterator[None]:
        """Raise `BadEvent` for an error response that concerns only `resource`."""
        try:
            yield
        except SchemaRegistryError as error:
            # A plain 404 may mean a wrong URL, or a registry without GUIDs. A second request tells them apart.
            is_invalid_request = error.http_status_code in _INVALID_REQUEST_STATUSES
            if is_invalid_request and (error.error_code in _NOT_FOUND_CODES or self._is_healthy()):
                raise BadEvent(f"the registry does not have {resource}") from None
            raise

    def _is_healthy(self) -> bool:
        """Return whether a lookup of an unused schema id gets a registry's not-found response."""
        try:
            self._client.get_schema(MAX_SCHEMA_ID)
        except SchemaRegistryError as error:
            return error.error_code in _NOT_FOUND_CODES
        return False

    @contextmanager
    def _wrap_failures(self, resource: str) -> Iterator[None]:
        try:
            yield
        except BadEvent:
            raise
        except Exception as error:  # A response that is not a registry's fails anywhere in the client's parser.
            self._client.clear_caches()  # It caches any JSON object that came with status 200.
            raise RegistryError(
                f"The schema registry at {self._url} failed a request for {resource}: {error!s:.300}. "
                "Check registry_url, registry_username, registry_password and ssl_ca_file."
            ) from None


def _require_definition(schema: Schema) -> Schema:
    if not schema.schema_str:
        raise TypeError("the response has no schema")
    return schema
