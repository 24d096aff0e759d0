"""Side effects in Python: the state that a function can reach, its changes, and their undoing."""

from backsweep.compiler.tracing.effects._snapshot import Change, Snapshot, is_same

__all__ = ["Change", "Snapshot", "is_same"]
