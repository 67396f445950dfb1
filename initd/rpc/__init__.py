"""Serving the wire: connections, dispatch, and what makes a call safe to repeat."""
