"""The calls about the guest as a whole, and its harness services."""
