"""Kubernetes Events and pod annotations."""
