"""`keelvm serve`."""
