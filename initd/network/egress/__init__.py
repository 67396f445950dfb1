"""The guest's side of the gateway: addresses for names, the way there, and what is refused."""
