"""One probe of one target: look, ask politely, watch for progress, and judge."""
