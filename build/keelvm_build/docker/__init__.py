"""Docker for guests, and what lets any container trust the gateway."""
