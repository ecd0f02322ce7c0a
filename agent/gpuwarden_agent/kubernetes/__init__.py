"""The cluster agent's watcher of Kubernetes."""
