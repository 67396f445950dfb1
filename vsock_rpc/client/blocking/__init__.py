"""The client for callers that have no event loop."""
