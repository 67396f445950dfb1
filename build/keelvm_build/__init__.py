"""Builds the kernel, the runtime, images and disks. It never mounts anything on the host."""
