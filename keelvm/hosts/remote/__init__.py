"""Another machine as a host. Nothing here needs Linux."""
