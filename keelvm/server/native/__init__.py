"""keelvm's own HTTP API, which `keelvm.hosts.remote` calls."""
