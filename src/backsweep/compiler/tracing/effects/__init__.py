"""Side effects in Python: the state that a function can reach, its changes, and their undoing."""
