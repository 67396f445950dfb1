"""keelvm in other tools. Each module stands on the public API alone."""
