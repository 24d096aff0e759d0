"""Wide cells on a CPU: features in the vector lanes, and the layers' product kernels.

`_layout` gives a schedule's arrays memory, and encodes it. `_time_loop` runs that encoding, calling
the loops that `_routines` compiles. All sizes are data to those, so none causes a compilation.
"""
