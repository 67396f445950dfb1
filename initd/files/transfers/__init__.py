"""File content on its way to or from the host."""
