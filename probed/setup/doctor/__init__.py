"""`probed doctor`: check each link between a config and a restart."""
