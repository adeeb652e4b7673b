"""What this machine shows: /proc, control groups, sockets, the journal and other programs."""
