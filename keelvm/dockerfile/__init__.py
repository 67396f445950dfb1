"""Building an image from a Dockerfile, with every step inside a VM. Start at `building`."""
