"""Finding the disks, making `/` of them, and mounting the rest."""
