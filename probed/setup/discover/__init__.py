"""`probed init`: find the model servers on this machine, and write a first config."""
