"""Reading and calling Kubernetes, for the cluster agent and the server."""
