"""Growing trees on gradients. Nothing here knows of a loss."""
