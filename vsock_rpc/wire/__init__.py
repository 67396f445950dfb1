"""The protocol, free of I/O. Both ends run these rules; docs/protocol.md describes them."""
