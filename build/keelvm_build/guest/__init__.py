"""Scripts that the guest's own Python runs. They import nothing of ours but each other."""
