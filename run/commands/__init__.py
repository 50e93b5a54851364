"""The command lines of the stage files. Each file's footer runs one of these by name."""
