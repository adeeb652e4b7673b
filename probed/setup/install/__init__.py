"""`probed install` and `uninstall`: gather facts, plan the steps, and verify the service."""
