"""Alerts: PagerDuty, Alertmanager and webhooks."""
