"""The settings and their loader. A flag overrides NEXTPICK_<NAME>, which overrides nextpick.toml."""

import os
import re
import tomllib
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from ssl import SSLContext
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta

from nextpick.config import tls
from nextpick.config.durations import Cooldown as Cooldown
from nextpick.config.durations import Duration as Duration
from nextpick.config.event_types import (
    DEFAULT_LEVELS,
    DEFAULT_NEGATIVE_TYPES,
    DEFAULT_PASSIVE_TYPES,
    EventTypes,
    split_type_names,
)
from nextpick.config.experiments import Experiment, check_experiments
from nextpick.config.feeds import DEFAULT_FEED, Exclude, Feed, FeedName
from nextpick.errors import UsageError
from nextpick.records.events import WireFormat
from nextpick.records.mapping import EventMapping

SETTINGS_PATH = Path("nextpick.toml")

Device = Literal["auto", "cpu", "cuda"]
SecurityProtocol = Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"]
SaslMechanism = Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "AWS_MSK_IAM"]

_TOPIC_NAME = r"^[A-Za-z0-9._-]{1,200}$"
_REGISTRY_URL = r"^(https?://[^@]+)?$"  # Error messages show this URL, so it must not contain credentials.
# The client secret is sent to this URL, so plain HTTP is accepted only on loopback.
_TOKEN_URL = r"^(https://[^@]+|http://(127\.0\.0\.1|localhost|\[::1\])(:\d+)?(/[^@]*)?)?$"
_SASL_EXTENSIONS = r"^([A-Za-z]+=[^,]+(, *[A-Za-z]+=[^,]+)*)?$"
# Kubernetes sets these for any Service whose name starts with "nextpick".
_SERVICE_LINK = re.compile(r"(.*_)?(service_host|service_port.*|port|port_\d+_.*)")


class Secret(str):
    """A string that `repr` redacts. Each setting NAME of this type can also be read from the file NAME_file."""

    @classmethod
    def parse(cls, text: object) -> Self:
        if not isinstance(text, str):
            raise ValueError("Expected a quoted string")
        return cls(text)

    def __repr__(self) -> str:
        return "<secret>" if self else "''"


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    brokers: Annotated[str, Meta(description="Bootstrap servers, separated by commas.")] = "127.0.0.1:9092"
    broker_timeout: Annotated[Duration, Meta(description="Timeout for a broker to start.")] = Duration(15)
    prefix: Annotated[str, Meta(pattern=_TOPIC_NAME, description="Prefix of every topic and group name.")] = "nextpick"
    events_topic: Annotated[str, Meta(description="Topic to read instead of <prefix>.events.")] = ""
    partitions: Annotated[int, Meta(ge=1, le=1024, description="Partitions of a new events topic.")] = 4
    replication_factor: Annotated[int, Meta(ge=0, description="Replicas of new topics; 0 chooses up to 3.")] = 0
    group_timeout: Annotated[Duration, Meta(description="Session timeout of the consumer group.")] = Duration(7)
    format: Annotated[WireFormat, Meta(description="Wire format of events.")] = "json"
    store: Annotated[str, Meta(min_length=1, description="Directory or fsspec URL of the store.")] = "./nextpick-store"
    state_directory: Annotated[
        str, Meta(description="Local directory for a worker's sessions and profiles. Empty keeps them in memory.")
    ] = "./nextpick-state"
    cached_sessions: Annotated[int, Meta(ge=0, description="Sessions, and profiles, that a worker caches.")] = 100_000
    count: Annotated[int, Meta(ge=1, le=500, description="Items per recommendation.")] = 20
    exclude: Annotated[Exclude, Meta(description="Which of the user's items to exclude.")] = "current"
    session_timeout: Annotated[Duration, Meta(description="Idle time that ends a session.")] = Duration(1800)
    search: Annotated[Literal["auto", "exact"], Meta(description="auto uses the release's index, if any.")] = "auto"
    device: Annotated[Device, Meta(description="auto uses CUDA when it works.")] = "auto"
    http_token: Annotated[Secret, Meta(description="Bearer token that HTTP callers must send.")] = Secret()
    http_token_file: Annotated[str, Meta(description="File that holds the HTTP token.")] = ""
    seed: Annotated[int, Meta(ge=0, description="Seed of training and of the simulated shop.")] = 0
    train_window: Annotated[
        Duration | None,
        Meta(description="Training window, back from the newest event. Unset: a million events and 90d more."),
    ] = None
    retention: Annotated[Duration, Meta(description="Retention period of the event history.")] = Duration("inf")
    scratch_every: Annotated[Duration, Meta(description="Interval of training from scratch.")] = Duration(7 * 86400)
    gate_sessions: Annotated[int, Meta(ge=1, description="Minimum number of held-out sessions for the gate.")] = 100
    rollout: Annotated[Literal["canary", "direct", "manual"], Meta(description="Rollout policy.")] = "canary"
    canary_percent: Annotated[int, Meta(ge=1, le=99, description="Percentage of new sessions for a canary.")] = 10
    canary_time: Annotated[Duration, Meta(description="Timeout for a canary's verdict.")] = Duration(600)
    shadow_percent: Annotated[int, Meta(ge=1, le=100, description="Percentage of sessions a shadow scores.")] = 10
    keep_releases: Annotated[int, Meta(ge=0, description="Releases to keep besides those in use.")] = 5
    levels: Annotated[str, Meta(description="Positive event types, weakest first.")] = DEFAULT_LEVELS
    negative_types: Annotated[str, Meta(description="Event types that count against an item.")] = DEFAULT_NEGATIVE_TYPES
    passive_types: Annotated[str, Meta(description="Event types that are only stored.")] = DEFAULT_PASSIVE_TYPES
    purchase_cooldown: Annotated[Cooldown, Meta(description="Time to withhold a purchase for.")] = Cooldown(30 * 86400)
    attribution_window: Annotated[Duration, Meta(description="Time for which a click earns credit.")] = Duration(604800)
    positive_from: Annotated[float, Meta(description="Minimum rating that counts as positive.")] = 0
    profile_timeout: Annotated[Duration, Meta(description="Idle time that ends a profile.")] = Duration(90 * 86400)
    explore: Annotated[float, Meta(ge=0, le=1, description="Fraction of a list for cold-start items.")] = 0.05
    online_ranker: Annotated[bool, Meta(description="Rerank with live counts where that helps.")] = True
    advertise: Annotated[str, Meta(description="HOST:PORT at which other workers reach this one's HTTP.")] = ""
    log_format: Annotated[Literal["text", "json"], Meta(description="Log format on standard error.")] = "text"
    maven_url: Annotated[str, Meta(description="Mirror of Maven Central for the local broker's jars.")] = ""
    security_protocol: Annotated[SecurityProtocol, Meta(description="Broker security protocol.")] = "PLAINTEXT"
    ssl_ca_file: Annotated[str, Meta(description="PEM file of the trusted CAs.")] = ""
    ssl_cert_file: Annotated[str, Meta(description="PEM file of the client certificate, for mutual TLS.")] = ""
    ssl_key_file: Annotated[str, Meta(description="PEM file of that certificate's key.")] = ""
    ssl_key_password: Annotated[Secret, Meta(description="Password of that key.")] = Secret()
    ssl_key_password_file: Annotated[str, Meta(description="File that holds the key's password.")] = ""
    sasl_mechanism: Annotated[SaslMechanism, Meta(description="SASL mechanism at the brokers.")] = "PLAIN"
    sasl_username: Annotated[str, Meta(description="User name at the brokers.")] = ""
    sasl_password: Annotated[Secret, Meta(description="Password at the brokers.")] = Secret()
    sasl_password_file: Annotated[str, Meta(description="File that holds the password at the brokers.")] = ""
    sasl_oauth_token_url: Annotated[str, Meta(pattern=_TOKEN_URL, description="OIDC token endpoint.")] = ""
    sasl_oauth_scope: Annotated[str, Meta(description="Scope to request from the token endpoint.")] = ""
    sasl_oauth_token_file: Annotated[str, Meta(description="File that holds the OAUTHBEARER token.")] = ""
    sasl_oauth_extensions: Annotated[str, Meta(pattern=_SASL_EXTENSIONS, description="NAME=VALUE,... for SASL.")] = ""
    aws_region: Annotated[str, Meta(description="Region of the MSK cluster, for AWS_MSK_IAM.")] = ""
    registry_url: Annotated[str, Meta(pattern=_REGISTRY_URL, description="Schema registry, for Avro.")] = ""
    registry_username: Annotated[str, Meta(description="User name at the schema registry.")] = ""
    registry_password: Annotated[Secret, Meta(description="Password at the schema registry.")] = Secret()
    registry_password_file: Annotated[str, Meta(description="File that holds the password at the registry.")] = ""
    mapping: EventMapping = EventMapping()
    feeds: dict[FeedName, Feed] = {}
    experiments: dict[FeedName, Experiment] = {}

    def __post_init__(self) -> None:
        check_experiments(self.experiments, self.get_served_feeds())
        self.create_event_types()

    @property
    def events_topic_name(self) -> str:
        return self.events_topic or f"{self.prefix}.events"

    @property
    def level_names(self) -> list[str]:
        return split_type_names(self.levels)

    def create_event_types(self, negative_below: float | None = None) -> EventTypes:
        """Return the event classifier. `negative_below` is the rating threshold of a log or a release, if any."""
        return EventTypes(self.levels, self.negative_types, self.passive_types, self.positive_from, negative_below)

    def get_feed(self, name: str) -> Feed:
        """Return the feed `name`, whether configured or not, with all defaults applied."""
        return self.feeds.get(name, Feed()).with_defaults(name, self.exclude)

    def get_served_feeds(self) -> dict[str, Feed]:
        return {name: self.get_feed(name) for name in (DEFAULT_FEED, *self.feeds)}

    def create_tls_context(self, trust_system_cas: bool = False) -> SSLContext:
        cert_file, key_file = self.ssl_cert_file, self.ssl_key_file or self.ssl_cert_file
        return tls.create_context(self.ssl_ca_file, trust_system_cas, cert_file, key_file, self.ssl_key_password)


def load_settings(flags: Mapping[str, Any] | None = None) -> Settings:
    """Merge SETTINGS_PATH, the NEXTPICK_* variables and those `flags` that are not None, and validate the result."""
    merged_values: dict[str, Any] = {}
    for source, values in _read_sources(flags).items():
        merged_values |= values | _read_secret_files(_convert_settings(values, source), source)
    settings = _convert_settings(merged_values, "settings")
    _check_consistency(settings)
    return settings


def is_configured(name: str, flags: Mapping[str, Any]) -> bool:
    """Return whether any source of `load_settings` gives the setting `name`, even with its default value."""
    return any(name in values for values in _read_sources(flags).values())


def parse_feeds(content: bytes) -> dict[str, Feed]:
    """Return the feeds in the `content` of a settings file. The whole file is validated, as it is at start-up."""
    return _convert_settings(_parse_toml(content), str(SETTINGS_PATH)).feeds


def parse_experiments(content: bytes) -> dict[str, Experiment]:
    """Like `parse_feeds`, for the experiments."""
    return _convert_settings(_parse_toml(content), str(SETTINGS_PATH)).experiments


def _read_sources(flags: Mapping[str, Any] | None) -> dict[str, dict[str, Any]]:
    """Return the values of each source, from the lowest precedence to the highest."""
    prefix = "NEXTPICK_"
    variables = {key.removeprefix(prefix).lower(): value for key, value in os.environ.items() if key.startswith(prefix)}
    return {
        str(SETTINGS_PATH): _parse_toml(SETTINGS_PATH.read_bytes()) if SETTINGS_PATH.exists() else {},
        "NEXTPICK_* variables": {name: value for name, value in variables.items() if not _SERVICE_LINK.fullmatch(name)},
        "flags": {name: value for name, value in (flags or {}).items() if value is not None},
    }


def _parse_toml(content: bytes) -> dict[str, Any]:
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except ValueError as error:
        raise UsageError(f"{SETTINGS_PATH} is not valid TOML: {error}") from None


def _read_secret_files(settings: Settings, source: str) -> dict[str, str]:
    secrets = {}
    for name in Settings.__struct_fields__:
        if path := getattr(settings, f"{name}_file", ""):
            if getattr(settings, name):
                raise UsageError(f"Both {name} and {name}_file are set in {source}. Keep one.")
            try:
                secrets[name] = Path(path).read_text("utf-8-sig").rstrip("\r\n")
            except (OSError, UnicodeError) as error:
                # The message omits `path`, which may be the secret itself, assigned to the wrong setting.
                reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
                raise UsageError(f"Cannot read the {name}_file that is set in {source}: {reason}.") from None
            if not secrets[name]:
                raise UsageError(f"The {name}_file {path} is empty.")
    return secrets


def _check_consistency(settings: Settings) -> None:
    """Reject conflicting settings. Unused credentials would leave a connection less secure than intended."""
    protocol = settings.security_protocol
    _check_sasl_settings(settings)
    urls = settings.registry_url, settings.sasl_oauth_token_url
    uses_tls = protocol.endswith("SSL") or any(url.startswith("https:") for url in urls)
    if not uses_tls and (settings.ssl_ca_file or settings.ssl_cert_file):
        raise UsageError(f"A certificate is set, but security_protocol is {protocol}. Set it to SSL or SASL_SSL.")
    if settings.ssl_key_file and not settings.ssl_cert_file:
        raise UsageError("ssl_key_file is set without its certificate. Set ssl_cert_file too.")
    if settings.format == "avro" and not settings.registry_url:
        raise UsageError("The format avro needs a schema registry. Set registry_url.")


def _check_sasl_settings(settings: Settings) -> None:
    """Require the settings that `sasl_mechanism` needs, and reject those that it would ignore."""
    protocol, mechanism = settings.security_protocol, settings.sasl_mechanism
    credentials = {"sasl_username", "sasl_password"}
    oauth = {"sasl_oauth_token_url", "sasl_oauth_scope", "sasl_oauth_token_file", "sasl_oauth_extensions"}
    configured = {name for name in (*credentials, *oauth, "aws_region") if getattr(settings, name)}
    if not protocol.startswith("SASL"):
        if configured or mechanism in ("OAUTHBEARER", "AWS_MSK_IAM"):
            name = min(configured, default="sasl_mechanism")
            raise UsageError(f"{name} is set, but security_protocol is {protocol}. Set it to SASL_SSL.")
        return
    optional: set[str] = set()
    if mechanism == "AWS_MSK_IAM":
        required, error_message = {"aws_region"}, "AWS_MSK_IAM needs aws_region."
    elif mechanism != "OAUTHBEARER":
        required = credentials
        error_message = f"{protocol} needs sasl_username, and NEXTPICK_SASL_PASSWORD or sasl_password_file."
    else:
        error_message = (
            "OAUTHBEARER needs either sasl_oauth_token_file, or sasl_oauth_token_url with sasl_username (the client "
            "id) and NEXTPICK_SASL_PASSWORD or sasl_password_file (the client secret)."
        )
        if settings.sasl_oauth_token_file:
            required, optional = {"sasl_oauth_token_file"}, {"sasl_oauth_extensions"}
        else:
            required, optional = credentials | {"sasl_oauth_token_url"}, oauth
    if required - configured:
        raise UsageError(error_message)
    if unused := configured - required - optional:
        raise UsageError(f"{min(unused)} is set, but {mechanism} with {min(required)} does not use it. Remove it.")


def _convert_settings(values: Mapping[str, Any], source: str) -> Settings:
    for name in values.keys() - Settings.__struct_fields__:
        matches = get_close_matches(name, Settings.__struct_fields__, 1)
        raise UsageError(f"Unknown setting {name!r} in {source}." + (f" Is it {matches[0]!r}?" if matches else ""))
    # Each table is converted separately first, because msgspec's error message does not include dictionary keys.
    for label, table_type in ("feed", Feed), ("experiment", Experiment):
        for name, table in tables.items() if isinstance(tables := values.get(f"{label}s"), dict) else ():
            _convert_struct(table, table_type, f"{source}, {label} {name}")
    return _convert_struct(values, Settings, source)


def _convert_struct[T](values: Any, struct_type: type[T], source: str) -> T:
    try:
        return msgspec.convert(values, struct_type, strict=False, dec_hook=lambda cls, value: cls.parse(value))
    except msgspec.ValidationError as error:
        raise UsageError(f"Invalid setting in {source}: {str(error).replace('$.', '')}") from None
