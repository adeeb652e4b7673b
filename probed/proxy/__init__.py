"""`probed proxy`: an optional pass-through that keeps a server's faults from its users."""
