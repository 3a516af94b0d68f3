"""`fit` and what it adds to the pure core: early stopping, progress and continuing a model."""
