"""Read this machine: /proc, control groups, sockets, the journal and other programs."""
