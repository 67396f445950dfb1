"""HTTP/1.1 and HTTP/2, as the gateway speaks them to both sides."""
