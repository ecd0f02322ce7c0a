"""What every service that changes a cluster needs: a leader, a breaker and a log."""
