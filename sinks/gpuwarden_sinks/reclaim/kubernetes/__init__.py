"""Reclaiming through the Kubernetes API."""
