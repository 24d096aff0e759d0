"""The loop over stacked layers, and the back ends that run a layer or a cell."""
