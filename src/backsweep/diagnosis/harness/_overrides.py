"""Changes to what a model computes, which make its derivatives measurable."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from backsweep._torch import DispatchMode, is_opaque_to_torch, tree_map
from backsweep.diagnosis._errors import Unverifiable

_WIDER = dict.fromkeys([torch.float32, torch.float16, torch.bfloat16], torch.float64)
_WIDER |= dict.fromkeys([torch.complex64, torch.complex32], torch.complex128)
# Options with which a gradient is, by design, not the derivative.
_PLAIN_OPTIONS: dict[Any, dict[str, Any]] = {
    functional.embedding: {"max_norm": None, "scale_grad_by_freq": False, "padding_idx": None},
    functional.embedding_bag: {"max_norm": None, "scale_grad_by_freq": False},
}


class InFloat64(TorchFunctionMode):
    """Widens what a model makes, casts or captures in a narrower dtype."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("float", "half", "bfloat16"):
            return args[0].double()
        if name in ("cfloat", "chalf"):
            return args[0].cdouble()
        keeps = int(_needs_original_tensor(name))
        others, keywords = tree_map(
            widened, (args[keeps:], kwargs or {}), is_leaf=is_opaque_to_torch
        )
        return function(*args[:keeps], *others, **keywords)


def _needs_original_tensor(name: str) -> bool:
    is_in_place = name.endswith("_") and not name.endswith("__")
    return is_in_place or name.startswith(("__i", "__set", "__get__"))


def widened(value: Any) -> Any:
    """Return a tensor or a dtype in double precision, and anything else as it is."""
    if isinstance(value, Tensor):
        return value.to(_WIDER[value.dtype]) if value.dtype in _WIDER else value
    return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value


class TrueDerivatives(TorchFunctionMode):
    """Turns off the ways in which PyTorch means a gradient to differ from the derivative.

    Attributes:
        reads_values: whether the model has read a tensor into Python, as an adaptive solver does.
        turned_off: the options that it has replaced, such as `embedding's max_norm`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.reads_values = False
        self.turned_off: set[str] = set()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        self.reads_values |= name in ("tolist", "item", "__bool__")
        if name in ("_standard_gamma", "_sample_dirichlet"):
            raise Unverifiable("it runs, but differences cannot check a gamma sample's gradient")
        given, plain = kwargs or {}, _PLAIN_OPTIONS.get(function, {})
        self.turned_off |= {f"{name}'s {k}" for k, v in plain.items() if given.get(k, v) is not v}
        return function(*args, **given | plain)


def make_measurable(model: nn.Module) -> None:
    """Change `model`, which is `isolated`."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():  # A gate that starts at zero would hide what it gates.
        if parameter.requires_grad and not parameter.any():
            dtype = torch.complex64 if parameter.is_complex() else None
            noise = torch.randn(parameter.shape, generator=generator, dtype=dtype, device="cpu")
            parameter.detach().copy_(noise / 10)
    for module in model.modules():  # Spectral norm's gradient holds its vectors fixed.
        tables = (each for each in vars(module).values() if isinstance(each, dict))
        for member in (member for table in tables for member in table.values()):
            if type(member).__name__.endswith("SpectralNorm"):
                member.n_power_iterations = 0


class ConstantNoise(DispatchMode):
    """Gives every element of a random tensor one value, so that rows get the same in any order."""

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operation(*args, **kwargs or {})
        is_random = torch.Tag.nondeterministic_seeded in operation.tags
        if is_random and isinstance(result, Tensor) and result.numel():
            return result.fill_(1 if result.is_floating_point() else 0)
        return result
