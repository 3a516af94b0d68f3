"""Everything that evaluates a loss: its derivatives, the starting constant and the leaf values."""
