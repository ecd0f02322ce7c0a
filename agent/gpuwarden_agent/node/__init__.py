"""The node agent's sampling."""
