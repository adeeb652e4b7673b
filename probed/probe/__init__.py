"""One round on one target: `round` observes, and `verdict` judges."""
