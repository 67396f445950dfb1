"""Inspect's sandbox type `keelvm`."""
