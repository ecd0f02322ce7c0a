"""A real sshd on loopback, and a client configuration in which every node name leads to it.

with Sshd(path=gpus.bin) as sshd:  # The folder comes first on the remote PATH.
    shell = SshShell("node51", config_file=str(sshd.config))
    run_cli("doctor", env=sshd.env)  # Its `ssh` uses that configuration.
    sshd.route("node52", free_port())  # A dead node.
"""

import getpass
import os
import shlex
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.support.processes import Process, free_port
from tests.support.programs import program


class Sshd(Process):
    def __init__(self, path: Path | None = None) -> None:
        self.port = free_port()
        self.folder = folder = Path(tempfile.mkdtemp(prefix="gpuwarden-test-sshd-"))
        self.config, self.known_hosts = folder / "config", folder / "known_hosts"
        for key in ("host", "user"):
            command = [program("ssh-keygen"), "-qt", "ed25519", "-N", "", "-f", folder / key]
            subprocess.run(command, check=True)
        self.known_hosts.write_text(f"stand-in {(folder / 'host.pub').read_text()}")
        remote_path = shlex.quote(f"{path or folder}:/usr/bin:/bin")
        (folder / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{self.port}\nHostKey {folder}/host\nPidFile none\n"
            f"AuthorizedKeysFile {folder}/user.pub\nStrictModes no\nUsePAM no\nPermitUserRC no\n"
            "PasswordAuthentication no\nKbdInteractiveAuthentication no\nMaxStartups 100\n"
            # The developer's own profile stays out of it, but profiles do print things.
            f"SetEnv HOME={folder}\n"
            f"ForceCommand printf Welcome; PATH={remote_path} exec $SSH_ORIGINAL_COMMAND\n"
        )
        self.config.write_text(
            f"Host *\nHostName 127.0.0.1\nPort {self.port}\nUser {getpass.getuser()}\n"
            f"IdentityFile {folder}/user\nIdentitiesOnly yes\nIdentityAgent none\n"
            f"HostKeyAlias stand-in\nUserKnownHostsFile {self.known_hosts}\n"
            "GlobalKnownHostsFile /dev/null\nKexAlgorithms curve25519-sha256\n"
        )
        wrapper = folder / "bin" / "ssh"
        wrapper.parent.mkdir()
        wrapper.write_text(f'#!/bin/sh\nexec {program("ssh")} -F {self.config} "$@"\n')
        wrapper.chmod(0o755)
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)
        super().__init__([program("sshd"), "-D", "-e", "-f", folder / "sshd_config"])
        self.env = {"PATH": f"{wrapper.parent}{os.pathsep}{os.environ['PATH']}"}

    @property
    def logins(self) -> int:
        return self.log.count("Accepted publickey")

    def route(self, host: str, port: int) -> None:
        """Send one node name to another loopback port."""
        self.config.write_text(f"Host {host}\nPort {port}\n{self.config.read_text()}")

    def __enter__(self) -> "Sshd":
        self.start()
        self.wait_until(lambda: socket.create_connection(("127.0.0.1", self.port)).close() or True)
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        shutil.rmtree(self.folder)
