"""Reading E2B's requests, and writing its answers and errors."""
