"""Private. The sweeps as Triton kernels, at any size.

`_persistent` runs a whole sequence in one launch, and `_stepwise` has a launch for each step.
`_variants` chooses between them, and `_launch` prepares the call. Both kinds share `_tokens`, which
calls the cell's equations as `_codegen` prints them.
"""
