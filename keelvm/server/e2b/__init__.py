"""E2B's API, served from the host. The guest has no part in it beyond its own calls."""
