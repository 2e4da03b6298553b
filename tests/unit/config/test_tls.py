"""Certificate verification with a CA from plain `openssl req -x509`, which has no key usage extension."""

import asyncio
import ssl
import subprocess

import pytest

from nextpick.config.settings import Settings


@pytest.fixture(scope="module")
def certificate_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("openssl")
    (directory / "extensions").write_text("subjectAltName=DNS:kafka.test")
    for arguments in [
        "req -x509 -newkey rsa:2048 -nodes -subj /CN=ca -keyout ca.key -out ca.pem",
        "req -x509 -newkey rsa:2048 -nodes -subj /CN=other -keyout other.key -out other.pem",
        "req -newkey rsa:2048 -nodes -subj /CN=kafka -keyout server.key -out server.csr",
        "x509 -req -in server.csr -CA ca.pem -CAkey ca.key -set_serial 1 -extfile extensions -out server.pem",
    ]:
        subprocess.run(["openssl", *arguments.split()], cwd=directory, check=True, capture_output=True)
    return directory


async def get_peer_certificate(directory, ca_name, hostname):
    server_context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    server_context.load_cert_chain(directory / "server.pem", directory / "server.key")
    client_context = Settings(ssl_ca_file=str(directory / ca_name)).create_tls_context()
    async with await asyncio.start_server(lambda _, peer: peer.close(), "127.0.0.1", 0, ssl=server_context) as server:
        address = server.sockets[0].getsockname()
        _, writer = await asyncio.open_connection(*address, ssl=client_context, server_hostname=hostname)
        certificate = writer.get_extra_info("peercert")
        writer.close()
        return certificate


async def test_plain_openssl_ca_is_accepted(certificate_directory):
    certificate = await get_peer_certificate(certificate_directory, "ca.pem", "kafka.test")
    assert certificate["subjectAltName"] == (("DNS", "kafka.test"),)


async def test_certificate_from_another_ca_is_rejected(certificate_directory):
    with pytest.raises(ssl.SSLCertVerificationError, match="unable to get local issuer"):
        await get_peer_certificate(certificate_directory, "other.pem", "kafka.test")


async def test_wrong_hostname_is_rejected(certificate_directory):
    with pytest.raises(ssl.SSLCertVerificationError, match="Hostname mismatch"):
        await get_peer_certificate(certificate_directory, "ca.pem", "other.test")
