"""Models in files: jaxboost's own format, and exports."""
