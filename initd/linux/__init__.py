"""Thin layers over the kernel: system calls, descriptors, accounts and namespaces."""
