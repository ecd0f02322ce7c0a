"""How to reach Kubernetes, for the cluster agent and the server alike."""

import os
from typing import TYPE_CHECKING, Annotated

from gpuwarden_common.errors import UserError
from gpuwarden_common.settings import Section, about

if TYPE_CHECKING:
    from lightkube import AsyncClient

FIELD_MANAGER = "gpuwarden"


class KubernetesSettings(Section, frozen=True):
    """The Kubernetes API. Inside a pod, its ServiceAccount is used."""

    kubeconfig: Annotated[
        str, about("The kubeconfig to use outside a pod. ~/.kube/config is not a default.")
    ] = ""

    @property
    def configured(self) -> bool:
        return bool(self.kubeconfig or os.environ.get("KUBERNETES_SERVICE_HOST"))

    def client(self) -> "AsyncClient":
        from lightkube import AsyncClient, ConfigError, KubeConfig

        try:
            if self.kubeconfig:
                config = KubeConfig.from_file(self.kubeconfig)
            else:
                config = KubeConfig.from_service_account()
            return AsyncClient(config=config, field_manager=FIELD_MANAGER)
        except (ConfigError, OSError) as error:
            raise UserError(
                f"Cannot set up the Kubernetes client: {error}. Set kubernetes.kubeconfig, or "
                "run in a pod with a ServiceAccount."
            ) from None
