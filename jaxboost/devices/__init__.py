"""`python -m jaxboost.devices` checks and times the kernels on whatever device is present."""
