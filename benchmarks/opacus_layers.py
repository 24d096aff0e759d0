"""Per-sample gradients from Opacus's own recurrent layers."""

import warnings
from collections.abc import Callable

import opacus
from opacus.validators import ModuleValidator
from torch import Tensor, nn

from benchmarks.measures import Job


def per_sample_job(
    model: nn.Module, x: Tensor, losses: Callable[[nn.Module, Tensor], Tensor]
) -> Job:
    if isinstance(model, nn.RNNBase):
        kind = getattr(opacus.layers, f"DP{type(model).__name__}")
        twin = layer = kind(model.input_size, model.hidden_size)
        twin.load_state_dict(model.state_dict())
    else:
        twin = ModuleValidator.fix(model)
        layer = twin.rnn
    wrapped = opacus.GradSampleModule(twin.to(x.device), batch_first=False, loss_reduction="sum")

    def run() -> Tensor:
        wrapped.zero_grad(set_to_none=True)
        with warnings.catch_warnings(action="ignore"):  # of its own hooks
            losses(wrapped, x).sum().backward()
        return layer.weight_hh_l0.grad_sample

    return run
