"""The two intermediate representations: a graph on tensors, and a program on scalars."""
