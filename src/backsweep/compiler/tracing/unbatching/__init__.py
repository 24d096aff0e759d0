"""The inverse of `vmap`: from the recording of a call on a batch to the graph of one row."""
