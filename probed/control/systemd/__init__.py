"""Read and restart systemd units over D-Bus. `manager.Manager` is the entry point."""
