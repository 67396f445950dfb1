"""The gateway: a guest's way out, to the names and ports that are allowed."""
