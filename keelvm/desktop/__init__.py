"""`box.desktop`: a guest's screen, mouse, keyboard and browser. Start reading at calls.py."""
