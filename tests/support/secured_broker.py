"""A real broker with a listener for each security protocol, and an authorizer that denies what no ACL allows."""

from contextlib import contextmanager

import trustme
from confluent_kafka import admin
from cryptography.hazmat.primitives import serialization

from nextpick.demo.local_broker import run_local_broker
from nextpick.utils.processes import find_free_port
from tests.support.deployment import wait_until

PASSWORD = "s3cret, with=odd characters"
ROLES = "creator", "worker", "trainer", "sender", "reader"
LISTENER_PROTOCOLS = {"TLS": "SSL", "MUTUAL": "SSL", "LOGIN": "SASL_SSL", "CLEAR": "SASL_PLAINTEXT"}


class SecuredBroker:
    def __init__(self, directory):
        self.directory = directory
        self._ports = {listener: find_free_port() for listener in ["PLAINTEXT", *LISTENER_PROTOCOLS]}
        self._authority = trustme.CA()
        self._authority.cert_pem.write_to_path(directory / "ca.pem")

    def get_address(self, listener):
        return f"127.0.0.1:{self._ports[listener]}"

    def issue_certificate(self, name, authority=None, password=None):
        """Write a key and its certificate to one file, and return its path. Java reads only PKCS #8 keys."""
        certificate = (authority or self._authority).issue_cert("127.0.0.1", common_name=name)
        key = serialization.load_pem_private_key(certificate.private_key_pem.bytes(), None)
        encryption = (
            serialization.BestAvailableEncryption(password.encode()) if password else serialization.NoEncryption()
        )
        key_pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption)
        (path := self.directory / f"{name}.pem").write_bytes(key_pem + certificate.cert_chain_pems[0].bytes())
        return str(path)

    def build_settings(self, listener, user="", mechanism="PLAIN"):
        protocol = LISTENER_PROTOCOLS[listener]
        settings = {"brokers": self.get_address(listener), "security_protocol": protocol}
        if protocol.endswith("SSL"):
            settings["ssl_ca_file"] = str(self.directory / "ca.pem")
        if listener == "MUTUAL":
            settings |= {"ssl_cert_file": self.issue_certificate(user, password=PASSWORD), "ssl_key_password": PASSWORD}
        if protocol.startswith("SASL"):
            settings |= {"sasl_mechanism": mechanism, "sasl_username": user, "sasl_password": PASSWORD}
        return settings

    def grant_acls(self, acls):
        """Grant each (user, operation, resource type, name) of `acls`. A name that ends in a dot is a prefix."""
        bindings = []
        for user, operation, resource_type, name in acls:
            pattern_type = "PREFIXED" if name.endswith(".") else "LITERAL"
            bindings.append(
                admin.AclBinding(resource_type, name, pattern_type, f"User:{user}", "*", operation, "ALLOW")
            )
        expected_count = self._count_acls() + len(bindings)
        for future in self.admin.create_acls(bindings).values():
            future.result(60)
        wait_until(lambda: self._count_acls() == expected_count)  # the broker receives them after the controller

    @contextmanager
    def run(self):
        port, data_directory = self._ports["PLAINTEXT"], self.directory / "kafka"
        properties = self._build_properties()
        with run_local_broker(
            port, data_directory, stop_timeout_seconds=0, extra_properties=properties
        ) as self.process:
            self.admin = admin.AdminClient({"bootstrap.servers": self.get_address("PLAINTEXT")})
            for mechanism in admin.ScramMechanism.SCRAM_SHA_256, admin.ScramMechanism.SCRAM_SHA_512:
                info = admin.ScramCredentialInfo(mechanism, 4096)
                credentials = [admin.UserScramCredentialUpsertion(role, info, PASSWORD.encode()) for role in ROLES]
                for future in self.admin.alter_user_scram_credentials(credentials).values():
                    future.result(60)
            yield self
            del self.admin

    def _count_acls(self):
        match_all = admin.AclBindingFilter("ANY", None, "ANY", None, None, "ANY", "ANY")
        return len(self.admin.describe_acls(match_all).result(60))

    def _build_properties(self):
        listeners = ",".join(f"{listener}://{self.get_address(listener)}" for listener in LISTENER_PROTOCOLS)
        users = " ".join(f'user_{role}="{PASSWORD}"' for role in ROLES)
        plain = f"org.apache.kafka.common.security.plain.PlainLoginModule required {users};"
        scram = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
        protocols = ",".join(f"{listener}:{protocol}" for listener, protocol in LISTENER_PROTOCOLS.items())
        # The anonymous principal is the super user: the broker itself, and the setup of the tests.
        return f"""
listeners={{listeners}},{listeners}
advertised.listeners=PLAINTEXT://{self.get_address("PLAINTEXT")},{listeners}
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,{protocols}
authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
super.users=User:ANONYMOUS
auto.create.topics.enable=false
ssl.keystore.type=PEM
ssl.keystore.location={self.issue_certificate("broker")}
ssl.truststore.type=PEM
ssl.truststore.location={self.directory / "ca.pem"}
ssl.principal.mapping.rules=RULE:^.*CN=([a-z]+).*$/$1/
listener.name.mutual.ssl.client.auth=required
listener.name.login.sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512
listener.name.login.plain.sasl.jaas.config={plain}
listener.name.login.scram-sha-256.sasl.jaas.config={scram}
listener.name.login.scram-sha-512.sasl.jaas.config={scram}
listener.name.clear.sasl.enabled.mechanisms=PLAIN
listener.name.clear.plain.sasl.jaas.config={plain}
"""
