"""Starting jobs, reading their output and controlling them."""
