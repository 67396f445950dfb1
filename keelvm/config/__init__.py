"""A VM's options: their declarations, their checks and their stored form."""
