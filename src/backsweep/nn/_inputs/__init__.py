"""Checks of a call's arguments, and the layouts that its input is brought to."""
