"""A throwaway certificate authority that writes PEM files.

authority = Authority(tmp_path)
server = authority.issue("server")
context.load_cert_chain(server.cert_file, server.key_file)  # Clients trust authority.ca_file.
"""

from dataclasses import dataclass
from pathlib import Path

import trustme
from cryptography.hazmat.primitives import serialization


@dataclass(frozen=True)
class KeyPair:
    cert_file: Path
    key_file: Path


class Authority:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._ca = trustme.CA()
        self.ca_file = folder / "ca.pem"
        self._ca.cert_pem.write_to_path(self.ca_file)

    def issue(self, name: str) -> KeyPair:
        """Issue a certificate for a client, or for a server on loopback."""
        issued = self._ca.issue_cert("127.0.0.1", "localhost", common_name=name)
        pair = KeyPair(self._folder / f"{name}.pem", self._folder / f"{name}.key")
        issued.cert_chain_pems[0].write_to_path(pair.cert_file)
        # Java reads only PKCS #8 keys.
        key = serialization.load_pem_private_key(issued.private_key_pem.bytes(), password=None)
        pair.key_file.write_bytes(
            key.private_bytes(
                serialization.Encoding.PEM,
                serialization.PrivateFormat.PKCS8,
                serialization.NoEncryption(),
            )
        )
        return pair
