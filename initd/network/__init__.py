"""The guest's names, its trust, and its side of the host's gateway. For PID 1 only."""
