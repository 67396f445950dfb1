"""A vhost-user-vsock device, so that QEMU needs neither root nor /dev/vhost-vsock.

It offers the same Unix socket as Firecracker: a client sends `CONNECT PORT`, reads `OK PORT`,
and then has a stream to that port of the guest. `device` talks to QEMU and runs the loop,
`switch` routes packets, `streams` has one connection's state, `rings` has the queues, and `memory`
reaches the guest's RAM.

Invariants:
- All that is read from guest memory is hostile, and can change at any moment. A descriptor or
  header is copied once and then checked. A broken ring raises `DeviceError`, which ends the
  device. A packet that breaks a stream's rules resets only that stream.
- Only the host opens a stream. A guest that tries is sent a reset.
- Memory is bounded: MAX_STREAMS streams, each with at most BUFFER bytes waiting in each direction.
- Flow control is by credit, the free space that the receiver has advertised. The guest is sent
  no more than its credit, and a stream on which it overruns our buffer is reset.
- One thread does everything, and never blocks on a stream or the guest. Each pass does bounded
  work, and streams send round robin, so that none can starve another.
- When QEMU stops a ring, every stream is closed. Clients reconnect.
"""
