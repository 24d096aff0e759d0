"""Continuous events and switches: where they happen, and the derivatives through them."""
