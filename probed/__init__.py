"""probed asks a model server to say hello, and restarts it when it hangs or emits garbage."""

__version__ = "0.3.0"
