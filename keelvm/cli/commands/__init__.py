"""The commands. Only the module of the one that is run is imported."""
