"""A fitted model, and how it predicts."""
