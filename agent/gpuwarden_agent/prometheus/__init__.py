"""Follows the Prometheus that scrapes dcgm-exporter, in the place of node agents."""
