"""`probed demo`: the real daemon, and a stand-in model server that goes bad."""
