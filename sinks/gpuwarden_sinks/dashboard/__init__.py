"""The dashboard: static files that read the JSON API."""
