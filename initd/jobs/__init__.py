"""Jobs: a command and all its descendants."""
