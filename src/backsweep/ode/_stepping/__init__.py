"""The forward pass: the integration loop, step-size control, event handling and the results."""
