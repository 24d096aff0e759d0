"""A row in each lane, as LLVM code: what a vector unit and a GPU's warp have in common."""
