"""The gateway's connections to the real servers."""
