"""Speed and memory, as ratios to a peer in one run. docs/performance.md has the method."""
