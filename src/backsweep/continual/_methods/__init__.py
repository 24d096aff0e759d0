"""The methods, and their checkpoint format.

EWC, MAS and SI share a quadratic penalty. Replay, GEM and A-GEM share an episodic memory.
"""
