"""The schedule for wide cells: features in the vector lanes, and the layers' product kernels.

`_arrays` turns a step's statements into operations on arrays. `_schedule` hoists and fuses those,
and `_layout` gives them memory and encodes them. `_time_loop` runs that encoding, calling the
loops that `_routines` compiles. All sizes are data to those, so none causes a compilation.
"""
