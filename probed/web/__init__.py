"""The routes, the metrics and the status page, all drawn from the daemon's snapshot."""
