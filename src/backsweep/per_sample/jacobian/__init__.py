"""The Jacobian of the losses, held in factored or lazy blocks, and its reductions."""
