"""Makes Faust authenticate as the other Kafka clients do."""

from faust.auth import Credentials, OAuthCredentials, SASLCredentials, SSLCredentials

from nextpick.config.settings import Settings
from nextpick.streams.kafka.connections import get_security_options


def get_faust_credentials(settings: Settings) -> Credentials | None:
    """Return the `broker_credentials` of a `faust.App`, or None for a plaintext connection."""
    options = get_security_options(settings)
    ssl_context = options.get("ssl_context")
    if token_provider := options.get("sasl_oauth_token_provider"):
        return OAuthCredentials(oauth_cb=token_provider, ssl_context=ssl_context)
    if "sasl_mechanism" in options:
        return SASLCredentials(
            username=settings.sasl_username,
            password=settings.sasl_password,
            mechanism=settings.sasl_mechanism,
            ssl_context=ssl_context,
        )
    return SSLCredentials(ssl_context) if ssl_context else None
