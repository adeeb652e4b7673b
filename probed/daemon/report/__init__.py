"""Status, logs, alerts and history. Nothing here can stop or cause a restart."""
