"""At most N restarts at once across a group of machines, agreed through etcd."""

from probed.fleet.gate import FleetGate
from probed.fleet.member import member_name

__all__ = ["FleetGate", "member_name"]
