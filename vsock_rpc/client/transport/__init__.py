"""Getting a call to the guest and its answer back, over connections that may die."""
