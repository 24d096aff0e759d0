"""Solves whose steps do not depend on the state: fixed ones, with callbacks at preset times.

The host works out every step beforehand, so a step launches little but its stages and never waits.
These are the steps that the general loop would take. A solve that turns out to fail is left to it.
"""
