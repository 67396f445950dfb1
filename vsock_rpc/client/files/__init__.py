"""The calls about the guest's files."""
