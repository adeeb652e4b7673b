"""At most N restarts at once across a group of machines, agreed through etcd."""

from probed.fleet.gate import FleetGate

__all__ = ["FleetGate"]
