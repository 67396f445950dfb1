"""File calls. They use no program of the guest's, and never touch a disk from the event loop."""
