"""`probed proxy`: an optional pass-through, in a process of its own. It offers no names."""
