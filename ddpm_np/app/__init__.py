"""The commands and their Python functions. This is the only part that knows all the others."""
