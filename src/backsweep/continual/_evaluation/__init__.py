"""Running a model on a loader's batches, and reading its output: axes, masks and likelihoods."""
