"""E2B's API, served from the host. The guest sees only keelvm's ordinary calls."""
