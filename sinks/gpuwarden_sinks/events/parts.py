"""The server's part for Kubernetes Events and pod annotations."""

from gpuwarden_schemas._internal.kubernetes import KubernetesSettings
from gpuwarden_sinks.events.settings import EventSettings
from gpuwarden_sinks.server import Context, Part


def build(context: Context, settings: EventSettings, kubernetes: KubernetesSettings) -> list[Part]:
    if context.simulated or not (settings.enabled and kubernetes.configured):
        return []
    # The Kubernetes client is slow to load, and a server outside Kubernetes never needs it.
    from gpuwarden_sinks.events.reporter import Reporter

    return [Reporter(context, settings, kubernetes)]
