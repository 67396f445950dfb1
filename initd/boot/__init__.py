"""What only PID 1 does. `init.main` is the one way in, and it starts with the guard."""
