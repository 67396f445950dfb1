"""The host's side: written once on anyio, with a blocking face."""
