"""Debian's kernel, the tuned one, and a user's own."""
