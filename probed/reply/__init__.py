"""Reads and judges any reply, for probes, the proxy, the client, reports and `scan`."""
