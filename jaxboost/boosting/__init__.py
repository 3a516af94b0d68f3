"""The pure core: settings, one round, and `init`, `step` and `boost`."""
