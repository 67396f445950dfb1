"""The proxy that leads HTTP requests and WebSockets to a guest's ports."""
