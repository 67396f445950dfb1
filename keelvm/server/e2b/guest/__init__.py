"""E2B's processes, files and watches, on top of a guest's calls."""
