"""The same rules for a traced cell, whose sweeps are scans that the compiler derives."""
