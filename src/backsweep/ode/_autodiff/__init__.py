"""The derivatives that a solve takes of the user's functions, for its own use."""
