"""Many machines as one host, on Ray.

Ray says which nodes there are, and holds each sandbox's CPUs and memory as a placement group.
Each node has one actor, which keeps a server of keelvm's own API running there. Clients call that
server directly, so neither data nor most lifecycle calls go through Ray.
"""
