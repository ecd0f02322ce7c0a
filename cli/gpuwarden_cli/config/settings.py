"""The whole settings file."""

import ipaddress
import os
from pathlib import Path
from typing import Annotated, Literal

from msgspec.structs import replace

from gpuwarden_agent.kubernetes.settings import ClusterAgentSettings
from gpuwarden_agent.prices.settings import PriceSettings
from gpuwarden_agent.settings import AgentSettings
from gpuwarden_agent.sources.settings import SourceSettings
from gpuwarden_common.kubernetes.settings import KubernetesSettings
from gpuwarden_common.prometheus_settings import PrometheusSettings
from gpuwarden_common.settings import Section, about
from gpuwarden_schemas import KafkaSettings, Secret
from gpuwarden_sinks.alerts.settings import AlertSettings
from gpuwarden_sinks.events.settings import EventSettings
from gpuwarden_sinks.fragmentation.settings import FragmentationSettings
from gpuwarden_sinks.history.settings import HistorySettings
from gpuwarden_sinks.metrics.settings import MetricSettings
from gpuwarden_sinks.owners.settings import OwnerSettings
from gpuwarden_sinks.quarantine.settings import QuarantineSettings
from gpuwarden_sinks.reclaim.settings import ReclaimSettings
from gpuwarden_stream.engine.settings import Rules
from gpuwarden_stream.settings import StreamSettings


class HttpSettings(Section, frozen=True):
    """The server's address as others see it, and who may call it."""

    url: Annotated[
        str,
        about("Where commands and links in alerts reach the server.", pattern=r"^(https?://.+)?$"),
    ] = ""
    token: Annotated[
        Secret | None, about("API token. Without one, the server makes `token` in `state_dir`.")
    ] = None
    read_token: Annotated[
        Secret | None, about("A second API token, which reads everything and changes nothing.")
    ] = None
    user_header: Annotated[
        str,
        about(
            "Header in which `trusted_proxies` name the user, such as X-Forwarded-User. The name "
            "is recorded with each change. It grants no access.",
            pattern=r"^[A-Za-z0-9_-]*$",
        ),
    ] = ""
    trusted_proxies: Annotated[
        tuple[str, ...], about("IP addresses or networks from which `user_header` is believed.")
    ] = ()

    def __post_init__(self) -> None:
        if bool(self.user_header) != bool(self.trusted_proxies):
            raise ValueError("set both `user_header` and `trusted_proxies`, or neither")
        for each in self.trusted_proxies:
            try:
                ipaddress.ip_network(each)
            except ValueError as error:
                raise ValueError(
                    f"in `trusted_proxies`, {error}; write it like 10.0.0.7 or 10.0.0.0/24"
                ) from None


class Settings(Section, frozen=True):
    """Every process reads the same file, and uses the tables that concern it."""

    cluster: Annotated[
        str, about("This cluster's name in keys and alerts.", pattern=r"^[^/]{1,128}$")
    ] = "default"
    state_dir: Annotated[
        str, about("Folder for history and the server's state. Empty: ~/.local/state/gpuwarden.")
    ] = ""
    log_level: Annotated[Literal["debug", "info", "warning"], about("Least level logged.")] = "info"
    kafka: KafkaSettings = KafkaSettings()
    kubernetes: KubernetesSettings = KubernetesSettings()
    prometheus: PrometheusSettings = PrometheusSettings()
    http: HttpSettings = HttpSettings()
    agent: AgentSettings = AgentSettings()
    sources: SourceSettings = SourceSettings()
    cluster_agent: ClusterAgentSettings = ClusterAgentSettings()
    prices: PriceSettings = PriceSettings()
    stream: StreamSettings = StreamSettings()
    rules: Rules = Rules()
    alerts: AlertSettings = AlertSettings()
    owners: OwnerSettings = OwnerSettings()
    events: EventSettings = EventSettings()
    metrics: MetricSettings = MetricSettings()
    history: HistorySettings = HistorySettings()
    reclaim: ReclaimSettings = ReclaimSettings()
    quarantine: QuarantineSettings = QuarantineSettings()
    fragmentation: FragmentationSettings = FragmentationSettings()

    def __post_init__(self) -> None:
        self.owners.receivers(self.alerts)

    def over_ssh(self, nodes: str | None, user: str | None) -> "Settings":
        """Return these settings with `--nodes` and `--ssh-user` applied."""
        agent = replace(
            self.agent,
            ssh_nodes=self.agent.ssh_nodes if nodes is None else nodes,
            ssh_user=self.agent.ssh_user if user is None else user,
        )
        return replace(self, agent=agent)

    @property
    def lock_path(self) -> Path:
        """The server that uses `state_dir` holds this file, and writes its URL there."""
        return self.state_path / "lock"

    @property
    def state_path(self) -> Path:
        if self.state_dir:
            return Path(self.state_dir).expanduser()
        return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser() / "gpuwarden"
