"""Read and restart units through systemd, a container engine or a command."""
