"""Functions of time that are given by data, and how a solve learns of their knots."""
