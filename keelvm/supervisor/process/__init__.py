"""The supervisor itself. `running.main` is where it starts."""
