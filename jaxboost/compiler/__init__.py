"""All that depends on JAX's version: traces and their keys, compiled programs, and hints to XLA."""
