"""The half of trusting a CA that the host does for a guest, by file calls. Start at stores.py."""
