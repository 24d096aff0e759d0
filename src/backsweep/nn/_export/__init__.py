"""Layers under `torch.export`, ONNX and `torch.jit.trace`, in standard operators."""
