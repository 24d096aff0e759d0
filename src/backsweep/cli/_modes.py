"""Ways to differentiate a batch-first layer. Each makes a job that returns one tensor."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor, func, nn
from torch.autograd import grad

from backsweep._torch import load_forward_mode

Job: TypeAlias = Callable[[], Tensor]
Mode: TypeAlias = Callable[[nn.Module, Tensor], Job]
Weights: TypeAlias = dict[str, Tensor]


def _flat(gradients: tuple[Tensor, ...]) -> Tensor:
    return torch.cat([gradient.reshape(-1) for gradient in gradients])


def _weights(layer: nn.Module) -> Weights:
    return {name: parameter.detach() for name, parameter in layer.named_parameters()}


def _loss(layer: nn.Module) -> Callable[[Weights, Tensor], Tensor]:
    return lambda weights, x: func.functional_call(layer, weights, x)[0].square().sum()


def _backward(layer: nn.Module, x: Tensor) -> Job:
    return lambda: _flat(grad(layer(x)[0].square().sum(), list(layer.parameters())))


def _gradient_penalty(layer: nn.Module, x: Tensor) -> Job:
    x = x.detach().requires_grad_()

    def job() -> Tensor:
        (slope,) = grad(layer(x)[0].sum(), x, create_graph=True)
        return _flat(grad(slope.square().sum(), list(layer.parameters())))

    return job


def _batched_backward(layer: nn.Module, x: Tensor) -> Job:
    def job() -> Tensor:
        losses = layer(x)[0][..., :16].square().sum((0, 1))
        rows = torch.eye(len(losses)).to(losses)
        return _flat(grad(losses, list(layer.parameters()), rows, is_grads_batched=True))

    return job


def _vmap_inputs(layer: nn.Module, x: Tensor) -> Job:
    return lambda: func.vmap(layer)(x)[0]


def _per_sample(layer: nn.Module, x: Tensor) -> Job:
    gradients = func.vmap(func.grad(_loss(layer)), (None, 0))
    return lambda: gradients(_weights(layer), x)["weight_hh_l0"]


def _ensemble(layer: nn.Module, x: Tensor) -> Job:
    members = {name: torch.stack([w, w / 2, w / 4, -w]) for name, w in _weights(layer).items()}
    return lambda: func.vmap(_loss(layer), (0, None))(members, x)


def _forward_mode(layer: nn.Module, x: Tensor) -> Job:
    load_forward_mode()
    return lambda: func.jvp(lambda x: layer(x)[0], (x,), (torch.ones_like(x),))[1]


def _hessian(layer: nn.Module, x: Tensor) -> Job:
    load_forward_mode()
    return lambda: func.hessian(_loss(layer), 1)(_weights(layer), x[0, :7])


def _compiled(layer: nn.Module, x: Tensor) -> Job:
    # The default compiler needs a C++ toolchain, which a newcomer may not have.
    # The lambda is needed because torch 2.11 runs a bare torch.nn layer without compiling it.
    run = torch.compile(lambda x: layer(x)[0], fullgraph=True, backend="aot_eager")
    return lambda: _flat(grad(run(x).square().sum(), list(layer.parameters())))


MODES: dict[str, Mode] = {
    "backward": _backward,
    "backward in eval mode": lambda layer, x: _backward(layer.eval(), x),
    "double backward": _gradient_penalty,
    "backward of 16 objectives": _batched_backward,
    "per-sample gradients": _per_sample,
    "vmap over inputs": _vmap_inputs,
    "vmap over 4 models": _ensemble,
    "forward mode": _forward_mode,
    "hessian": _hessian,
    "compile(fullgraph=True)": _compiled,
}
