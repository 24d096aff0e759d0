"""The parts of `backward`: one rank's gradients, task heads, other ranks, and the aggregation."""
