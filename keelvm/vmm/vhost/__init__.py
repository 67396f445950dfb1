"""A vhost-user-vsock device, so that QEMU needs neither root nor /dev/vhost-vsock.

It offers the same Unix socket as Firecracker. All that it reads from guest memory is hostile.
"""
