"""What the examples share. None of these is a program."""
