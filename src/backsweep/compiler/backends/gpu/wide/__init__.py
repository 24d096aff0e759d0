"""Wide cells on a GPU: Triton code for a token's features, around the library's products.

`_layout` splits a schedule into kernels, and `_codegen` prints those, as fused loops and calls of
`_routines`. `_launch` runs them on the tensors of `_memory`, by the layers' two routes: all the
steps in one launch, or a launch for each. Sizes are data to the code.
"""
