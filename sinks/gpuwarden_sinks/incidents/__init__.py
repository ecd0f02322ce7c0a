"""Incidents: each hardware fault, joined with the work that it stopped."""
