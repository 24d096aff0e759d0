"""Per-sample gradients from Opacus's own recurrent layers."""

import opacus.layers
from torch import Tensor, nn

from benchmarks.measures import Job


def per_sample_job(layer: nn.RNNBase, x: Tensor) -> Job:
    twin = getattr(opacus.layers, f"DP{type(layer).__name__}")(layer.input_size, layer.hidden_size)
    twin.load_state_dict(layer.state_dict())
    model = opacus.GradSampleModule(twin.to(x.device), loss_reduction="sum")

    def run() -> Tensor:
        model.zero_grad(set_to_none=True)
        model(x)[0].square().sum().backward()
        return twin.weight_hh_l0.grad_sample

    return run
