"""The requests that may follow a greeting. `sequence` chooses among them."""
