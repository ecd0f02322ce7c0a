"""How to reach Kafka."""

import ssl
from typing import Annotated, Any, Literal

from gpuwarden_schemas._errors import UserError
from gpuwarden_schemas._settings import Secret, Section, about


class KafkaSettings(Section, frozen=True):
    """The connection to Kafka, and the settings of the topics that the worker creates."""

    bootstrap: Annotated[str, about("Brokers, as comma-separated HOST:PORT pairs.")] = (
        "127.0.0.1:9092"
    )
    prefix: Annotated[
        str, about("Prefix of every topic's name.", pattern=r"^[A-Za-z0-9._-]{1,200}$")
    ] = "gpuwarden"
    partitions: Annotated[
        int, about("Partitions of a new topic, which limits the number of workers.", ge=1, le=4096)
    ] = 12
    replicas: Annotated[
        int,
        about(
            "Replication factor of a new topic. 0 means one per broker, up to three.", ge=0, le=16
        ),
    ] = 0
    tls: Annotated[bool, about("Use TLS. Any of the three files below turns it on too.")] = False
    ca_file: Annotated[str, about("CA certificate to trust in place of the system's.")] = ""
    cert_file: Annotated[str, about("Client certificate, in PEM.")] = ""
    key_file: Annotated[str, about("Client key, in PEM with no passphrase.")] = ""
    sasl_mechanism: Annotated[
        Literal["SCRAM-SHA-256", "SCRAM-SHA-512", "PLAIN", "OAUTHBEARER"], about("SASL mechanism.")
    ] = "SCRAM-SHA-512"
    username: Annotated[str, about("SASL user. Setting it turns SASL on.")] = ""
    password: Annotated[Secret | None, about("SASL password.")] = None
    token: Annotated[
        Secret | None,
        about("OAuth token, read again at each login. Setting it turns OAUTHBEARER on."),
    ] = None

    def client_options(self) -> dict[str, Any]:
        """Return keyword arguments for any aiokafka client."""
        options: dict[str, Any] = {"bootstrap_servers": self.bootstrap}
        protocol = "PLAINTEXT"
        if self.tls or self.ca_file or self.cert_file or self.key_file:
            protocol = "SSL"
            options["ssl_context"] = self._ssl_context()
        if self.token or self.sasl_mechanism == "OAUTHBEARER":
            if not self.token or self.username or self.password:
                raise UserError(
                    "OAUTHBEARER logs in with a token alone. Set kafka.token, and neither "
                    "kafka.username nor kafka.password."
                )
            protocol = f"SASL_{protocol}"
            options["sasl_mechanism"] = "OAUTHBEARER"
            options["sasl_oauth_token_provider"] = _token_provider(self.token)
        elif self.username or self.password:
            if not (self.username and self.password):
                raise UserError("Only one of kafka.username and kafka.password is set. Set both.")
            protocol = f"SASL_{protocol}"
            options["sasl_mechanism"] = self.sasl_mechanism
            options["sasl_plain_username"] = self.username
            options["sasl_plain_password"] = self.password.reveal()
        return options | {"security_protocol": protocol}

    def _ssl_context(self) -> ssl.SSLContext:
        setting = "kafka.ca_file"
        try:
            context = ssl.create_default_context(cafile=self.ca_file or None)
            if self.cert_file or self.key_file:
                setting = "kafka.cert_file and kafka.key_file"
                context.load_cert_chain(self.cert_file, self.key_file or None, password="")
        except OSError as error:
            raise UserError(
                f"Cannot load {setting}: {error.strerror}. Name readable PEM files."
            ) from None
        return context


def _token_provider(secret: Secret) -> object:
    from aiokafka.abc import AbstractTokenProvider

    class Provider(AbstractTokenProvider):  # type: ignore[misc]
        async def token(self) -> str:
            try:
                return secret.reveal()
            except UserError as error:
                # A running client tries again after this kind of error, and stops after others.
                raise ConnectionError(str(error)) from None

    secret.reveal()
    return Provider()
