"""How a unit is read and restarted: through systemd, a container engine or a command."""
