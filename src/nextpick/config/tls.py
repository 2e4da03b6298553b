"""The TLS context of every connection. Certificates and host names are always verified."""

from ssl import VERIFY_X509_STRICT, SSLContext, create_default_context

from nextpick.errors import NextpickError


class AuthenticationError(NextpickError):
    """Credentials or a certificate are invalid, so a retry cannot succeed."""


def create_context(
    ca_file: str, trust_system_cas: bool, cert_file: str, key_file: str, key_password: str
) -> SSLContext:
    """Trust `ca_file`, and the system's CAs if it is empty or `trust_system_cas` is set. `cert_file` may be empty."""
    try:
        context = create_default_context(cafile=ca_file or None)
    except OSError as error:
        raise AuthenticationError(f"Cannot read ssl_ca_file {ca_file} as PEM: {error.strerror}.") from None
    # Python's strict mode rejects a CA without a key usage extension, which `openssl req -x509` omits and other
    # Kafka clients accept. The chain, the validity period and the host name are still verified.
    context.verify_flags &= ~VERIFY_X509_STRICT
    if trust_system_cas:
        context.load_default_certs()
    if cert_file:
        try:
            # An empty password is passed too, because OpenSSL would otherwise prompt for one on the terminal.
            context.load_cert_chain(cert_file, key_file, key_password)
        except OSError as error:
            raise AuthenticationError(
                f"Cannot load the certificate in {cert_file} with the key in {key_file}: {error.strerror}. "
                "Both must be PEM and match each other, and an encrypted key needs its ssl_key_password."
            ) from None
    return context
