"""Features in the lanes, for wide cells on any device.

`_arrays` turns a step's statements into operations on arrays, which `_schedule` hoists and fuses.
"""
