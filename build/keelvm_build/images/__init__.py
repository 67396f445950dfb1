"""Images: the read-only lower layer of a sandbox's root. Nothing is unpacked to make one."""
