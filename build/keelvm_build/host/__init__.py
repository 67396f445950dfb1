"""What the builder and `keelvm` both need of the host: programs, locks and files."""
