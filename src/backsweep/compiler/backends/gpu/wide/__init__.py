"""Wide cells on a GPU: Triton code for a token's features, around the library's products.

`_layout` gives a schedule's arrays memory and splits it into kernels. `_codegen` prints those, as
calls of `_routines` and fused loops. `_launch` runs them by the layers' two routes: all the steps
in one launch, or a launch for each. Sizes are data to the code, so none causes a compilation.
"""
