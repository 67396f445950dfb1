"""The one process behind a running sandbox. It holds the VMM, the vsock device and the console.

`process` is that process, `client` is how others control it, and `protocol` is what they exchange.
SIGTERM shuts the VM down, and SIGKILL ends it at once.
"""
