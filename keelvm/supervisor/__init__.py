"""The one process behind a running sandbox. It holds the VMM, the vsock device and the console.

It says on its stdout why a boot failed, or READY. SIGTERM stops the VM in order.
"""
