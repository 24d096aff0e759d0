"""Calling a user's module on any device and in any precision, without changing it."""
