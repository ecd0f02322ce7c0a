"""Finds the programs that the tests run, and installs the missing ones.

    subprocess.run([program("helm"), "lint", chart], check=True)  # ORIGINS lists the names.

A program on PATH wins. Otherwise it comes from Debian's packages (as root) or from conda-forge
(into a cache folder). `python -m tests.support.programs` installs them up front, so that no
test spends its time limit on a download.
"""

import argparse
import asyncio
import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

CACHE = Path(os.environ.get("GPUWARDEN_TEST_CACHE") or Path.home() / ".cache" / "gpuwarden-test")
_KAFKA_POM = Path(__file__).with_name("kafka.pom.xml")


class ProgramMissing(Exception):
    """A program is absent and cannot be installed from here. The message says what to install."""


@dataclass(frozen=True)
class Origin:
    """The packages that provide a program. Debian's is preferred where it can be installed."""

    debian: str | None = None
    conda: tuple[str, ...] = ()


_JAVA = Origin(conda=("openjdk 17.*", "maven"))
_KUBERNETES = Origin(conda=("kubernetes-server 1.34.*", "kubernetes-client 1.34.*", "etcd"))
_PROMETHEUS = Origin("prometheus", conda=("prometheus",))

ORIGINS = {
    "java": _JAVA,
    "mvn": _JAVA,
    "etcd": _KUBERNETES,
    "kube-apiserver": _KUBERNETES,
    "kube-controller-manager": _KUBERNETES,
    "kube-scheduler": _KUBERNETES,
    "kubectl": _KUBERNETES,
    "biome": Origin(conda=("biome ==2.4.10",)),
    "helm": Origin(conda=("kubernetes-helm",)),
    "prometheus": _PROMETHEUS,
    "promtool": _PROMETHEUS,
    "cc": Origin("gcc libc6-dev", conda=("c-compiler",)),
    "prometheus-alertmanager": Origin("prometheus-alertmanager"),
    "chromium": Origin("chromium"),
    "sshd": Origin("openssh-server"),
    "ssh": Origin("openssh-client"),
    "ssh-keygen": Origin("openssh-client"),
    "kcat": Origin("kcat"),
    "jq": Origin("jq"),
    "systemd-analyze": Origin("systemd"),
}
# Needed only by long tests, so installed on first use.
_LONG_TESTS = {
    "slurmctld": Origin("slurmctld"),
    "slurmd": Origin("slurmd"),
    "slurmdbd": Origin("slurmdbd"),
    "scontrol": Origin("slurm-client"),
    "munged": Origin("munge"),
    "mariadbd": Origin("mariadb-server"),
    "faketime": Origin("faketime"),
}
ORIGINS |= _LONG_TESTS


def program(name: str) -> str:
    """Return the path of a program, installing it if need be, or raise ProgramMissing."""
    if path := _find(name):
        return path
    origin = ORIGINS.get(name, Origin())
    if origin.debian and _can_use_apt():
        _apt_install([name])
    elif origin.conda:
        _conda_install(origin.conda)
    if path := _find(name):
        return path
    remedy = f"Run: sudo apt-get install {origin.debian}" if origin.debian else "Put it on PATH."
    raise ProgramMissing(f"The tests need {name}, which is not installed. {remedy}")


def kafka_jars() -> Path:
    """Return a folder with Apache Kafka's jars, fetched through Maven on first use."""
    folder = CACHE / f"kafka-{_digest(_KAFKA_POM.read_text())}"
    if folder.exists():
        return folder
    maven = program("mvn")
    java_home = Path(program("java")).resolve().parents[1]
    with _install_lock("maven"):
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            _run(
                maven,
                "--batch-mode",
                f"--file={_KAFKA_POM}",
                "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies",
                f"-DoutputDirectory={partial}",
                JAVA_HOME=str(java_home),
            )
            partial.rename(folder)
    return folder


def _find(name: str) -> str | None:
    folders = [os.environ.get("PATH", os.defpath), "/usr/sbin"]
    if (origin := ORIGINS.get(name)) and origin.conda:
        prefix = _conda_prefix(origin.conda)
        if (prefix / ".complete").exists():
            folders.append(str(prefix / "bin"))
    return shutil.which(name, path=os.pathsep.join(folders))


@contextmanager
def _install_lock(installer: str) -> Iterator[None]:
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{installer}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _conda_prefix(specs: tuple[str, ...]) -> Path:
    return CACHE / f"{specs[0].split()[0]}-{_digest(repr(specs))}"


def _conda_install(specs: tuple[str, ...]) -> None:
    import rattler

    prefix = _conda_prefix(specs)

    async def install() -> None:
        print(f"Installing {', '.join(specs)} into {prefix}", file=sys.stderr)
        records = await rattler.solve(
            ["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect()
        )
        await rattler.install(records, prefix, show_progress=False)

    # On its own thread, because the caller may be inside an event loop already.
    with _install_lock("conda"), ThreadPoolExecutor(1) as thread:
        if not (prefix / ".complete").exists():
            thread.submit(asyncio.run, install()).result()
            (prefix / ".complete").touch()


def _can_use_apt() -> bool:
    return os.geteuid() == 0 and shutil.which("apt-get") is not None


def _apt_install(names: Iterable[str]) -> None:
    """Install, in one transaction, those of the programs that are missing and that Debian has."""
    apt = ("apt-get", "--yes", "--no-install-recommends", "--option=DPkg::Lock::Timeout=300")
    with _install_lock("apt"):
        missing = [ORIGINS[name].debian or "" for name in names if not _find(name)]
        if packages := sorted(set(" ".join(missing).split())):
            print(f"Installing {' '.join(packages)}", file=sys.stderr)
            with _services_kept_stopped():
                _run(*apt, "update")
                _run(*apt, "install", *packages, DEBIAN_FRONTEND="noninteractive")


@contextmanager
def _services_kept_stopped() -> Iterator[None]:
    """Debian starts a daemon as it installs it, on every interface, unless this policy refuses."""
    policy = Path("/usr/sbin/policy-rc.d")
    if policy.exists():
        if "exit 101" not in policy.read_text():
            raise ProgramMissing(
                f"{policy} may let new packages start services, so nothing was installed. "
                f"Install the Debian packages listed in {__file__} yourself."
            )
        yield
        return
    policy.write_text("#!/bin/sh\nexit 101\n")
    policy.chmod(0o755)
    try:
        yield
    finally:
        policy.unlink()


def _run(*command: str, **env: str) -> None:
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{(done.stdout + done.stderr)[-4000:]}")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def main() -> None:
    parser = argparse.ArgumentParser(description="Install the programs that the tests run.")
    parser.add_argument("--debian-only", action="store_true", help="needs no Python package")
    parser.add_argument("--run", nargs=argparse.REMAINDER, help="install only this, and run it")
    options = parser.parse_args()
    if options.run:
        os.execv(program(options.run[0]), options.run)
    names = [name for name in ORIGINS if name not in _LONG_TESTS]
    if _can_use_apt():
        try:
            _apt_install(names)
        except ProgramMissing as refusal:
            print(refusal, file=sys.stderr)
    if options.debian_only:
        return
    with ThreadPoolExecutor(1) as thread:
        jars = thread.submit(kafka_jars)
        for name in names:
            try:
                program(name)
            except ProgramMissing as missing:
                print(f"{missing} (Its tests will be skipped.)", file=sys.stderr)
        jars.result()


if __name__ == "__main__":
    main()
