"""The gateway: a guest's way out, to the names that are allowed, over HTTPS alone."""
