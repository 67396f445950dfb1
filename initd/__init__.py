"""The guest: PID 1 and its RPC services."""
