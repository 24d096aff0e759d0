"""Solves whose steps do not depend on the state: fixed ones, with callbacks at preset times.

The host works out every step beforehand, so a step launches little but its stages and never waits.
The general loop would take the same steps, in 2.2 times as long with RK4 on a small network.
A solve that turns out to fail is left to it.
"""
