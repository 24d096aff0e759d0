"""From one call of a Python function to the graph of one row, with guards for later calls."""
