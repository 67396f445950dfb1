"""The host's side: written once on anyio, with blocking classes generated from it."""
