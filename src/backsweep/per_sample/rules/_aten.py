"""Rules for PyTorch's own operations. Any subclass of `AtenRule` is found by its `kinds`.

Rules belong to operations, not modules, so functional calls and subclasses have them too.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from backsweep._torch import UnsupportedTorchError, outputs_of, saved
from backsweep.kernels import send
from backsweep.per_sample._graph import LossGraph, kind_of, output_of
from backsweep.per_sample._readback import Array, Readback
from backsweep.per_sample.jacobian import _blocks
from backsweep.per_sample.jacobian._blocks import DenseBlock, JacobianBlock
from backsweep.per_sample.jacobian._factored import LookupBlock, OuterBlock
from backsweep.per_sample.jacobian._sample_index import NO_OWNER, SampleIndex
from backsweep.per_sample.ownership._monitors import Cotangents, project
from backsweep.per_sample.ownership._precision import convolves_in_tf32
from backsweep.per_sample.rules._base import TapeRule

_RULES: dict[str, type["AtenRule"]] = {}


def aten_rules(
    graph: LossGraph, node: Node, activations: Collection[Node | None]
) -> list[TapeRule]:
    """Return the rules at `node`, if it has any. `activations` have another rule upstream."""
    rule_type = _RULES.get(kind := kind_of(node))
    if rule_type is None or isinstance(node, BackwardCFunction):  # A Function may have its name.
        return []
    result, edges = outputs_of(node)[0], graph.edges[node]
    if result.is_nested_tensor or not result.dtype.is_floating_point or 0 in result.shape:
        return []
    slots = [s for s in rule_type.kinds[kind] if s < len(edges) and edges[s][0] in graph.edges]
    try:
        rules = rule_type.match(node, slots, activations) if slots else []
    except (AttributeError, UnsupportedTorchError):  # It has other names for what is saved.
        return []
    return [r for r in rules if r.slots and (r.x is None or r.x.layout == torch.strided)]


class AtenRule(TapeRule):
    """The rule for a built-in node. By default that has one cotangent, whose rows are tokens."""

    # For each name of a node, less "Backward0", the places in `next_functions` of its weights.
    kinds: ClassVar[Mapping[str, tuple[int, ...]]]

    def __init_subclass__(cls) -> None:
        _RULES.update(dict.fromkeys(cls.kinds, cls))

    @classmethod
    def match(
        cls, node: Node, slots: list[int], activations: Collection[Node | None]
    ) -> list[Self]:
        """Return the rules for those of the weights, `slots`, that lead to a parameter."""
        return [cls(node, slots)]

    def blocks(self, of_token: Array, count: int) -> dict[int, JacobianBlock]:
        assert self.cotangents[0] is not None
        cotangent = self.tokens(self.cotangents[0])
        owners = SampleIndex(of_token, count, cotangent.device)
        return {slot: self.block(slot, cotangent, owners) for slot in self.slots}

    def block(self, slot: int, cotangent: Tensor, owners: SampleIndex) -> JacobianBlock:
        """Return the gradients at `slot`. By default they are a bias's: each sample's sum."""
        shape = _shape_at(self.node, slot)
        return DenseBlock(owners.sum(cotangent).reshape(owners.count, *shape))


class MatmulRule(AtenRule):
    """`x @ weight`, or `beta * bias + alpha * x @ weight`."""

    kinds: ClassVar = {"Mm": (1,), "Addmm": (0, 2)}

    def __init__(self, node: Node, slots: Collection[int]) -> None:
        has_bias, width = kind_of(node) == "Addmm", outputs_of(node)[0].shape[1]
        # What is added may be no bias, but have a row for each token.
        super().__init__(
            node, [s for s in slots if s or _shape_at(node, 0) in ([width], [1, width])]
        )
        self.alpha: float = saved(node, "alpha") if has_bias else 1
        self.beta: float = saved(node, "beta") if has_bias else 0
        self.x = saved(node, "mat1" if has_bias else "self") if any(slots) else None

    def block(self, slot: int, cotangent: Tensor, owners: SampleIndex) -> JacobianBlock:
        scale = self.alpha if slot else self.beta
        cotangent = cotangent if scale == 1 else cotangent * scale
        if self.x is None or not slot:
            return super().block(slot, cotangent, owners)
        return OuterBlock.of(self.x, cotangent, owners)


class ColumnMatmulRule(MatmulRule):
    """The same with `weight @ x`, whose columns are tokens. The planner tries it after the rows."""

    kinds: ClassVar = {}

    def __init__(self, graph: LossGraph, node: Node) -> None:
        super().__init__(node, ())
        edges, height = graph.edges[node], outputs_of(node)[0].shape[0]
        self.weight = len(edges) - 2  # its slot
        slots = [slot for slot in range(self.weight + 1) if edges[slot][0] in graph.edges]
        self.slots = [s for s in slots if s == self.weight or _shape_at(node, s) == [height, 1]]
        self.x = saved(node, "mat2").t() if self.weight in slots else None

    def tokens(self, values: Tensor) -> Tensor:
        return values.t()

    def block(self, slot: int, cotangent: Tensor, owners: SampleIndex) -> JacobianBlock:
        if slot != self.weight:
            return super().block(slot, cotangent, owners)
        assert self.x is not None
        return OuterBlock.of(self.alpha * cotangent, self.x, owners)


class EmbeddingRule(AtenRule):
    kinds: ClassVar = {"Embedding": (0,)}
    x: Tensor  # the indices
    takes_activations = False  # A table of positions is shared by the batch.
    taken: Array  # `x` on the host

    def __init__(self, node: Node, slots: Collection[int]) -> None:
        super().__init__(node, slots)
        self.x = saved(node, "indices").reshape(-1).long()
        names = "weight_sym_argsize_0", "padding_idx", "scale_grad_by_freq"
        self.rows, self.padding, self.by_frequency = (saved(node, name) for name in names)

    def tokens(self, values: Tensor) -> Tensor:
        return values.reshape(len(self.x), values.shape[-1])

    def request(self, readback: Readback) -> None:
        # The observer takes memory that NumPy can write to for data.
        indices = self.x.clone() if self.x.is_cpu else self.x
        readback.request(functools.partial(setattr, self, "taken"), indices)

    def block(self, slot: int, cotangent: Tensor, owners: SampleIndex) -> JacobianBlock:
        rows, padding, taken = self.rows, self.padding, self.taken
        if 0 <= padding < rows:
            of_token = np.where(taken == padding, NO_OWNER, owners.on_host)
            owners = SampleIndex(of_token, owners.count, owners.device)
        if self.by_frequency:
            cotangent = cotangent / send(np.bincount(taken)[taken, None], owners.device)
        block = LookupBlock(rows, self.x, cotangent, owners)
        block.taken = taken
        return block


class ConvolutionRule(AtenRule):
    kinds: ClassVar = {"Convolution": (1, 2)}
    x: Tensor

    def __init__(self, node: Node, slots: Collection[int]) -> None:
        super().__init__(node, slots)
        self.x, self.groups = saved(node, "input"), saved(node, "groups")
        names = "stride", "padding", "dilation", "transposed", "output_padding"
        self.geometry = {name: saved(node, name) for name in names}
        self.mixes_token = self.groups == 1

    def block(self, slot: int, cotangent: Tensor, owners: SampleIndex) -> JacobianBlock:
        if slot == 1:
            return _ConvolutionBlock(self, cotangent, owners)
        return super().block(slot, _over_positions(cotangent), owners)


class _ConvolutionBlock(JacobianBlock):
    """A convolution's weight. The samples become further groups of one convolution."""

    splits_rows = False

    def __init__(self, rule: ConvolutionRule, cotangent: Tensor, owners: SampleIndex) -> None:
        shape = _shape_at(rule.node, 1)
        super().__init__(owners.count, shape, rule.x.device)
        self.x, self.cotangent, self.owners = rule.x, cotangent, owners
        self.groups, self.geometry = rule.groups, rule.geometry
        self.skips_tokens = not owners.is_grid

    def fill(self, out: Tensor, samples: slice, rows: slice) -> None:
        dtype = torch.promote_types(out.dtype, torch.float32)
        x, cotangent = (
            self.owners.gather(tensor, samples).transpose(0, 1).flatten(1, 2).to(dtype)
            for tensor in (self.x, self.cotangent)
        )
        gradients = self._gradient(x, cotangent, len(out))
        out.copy_(gradients.reshape(len(out), self.rows, self.columns)[:, rows])

    def weighted(self, weights: Tensor) -> Tensor:
        if self._is_rounded(weights.dtype):
            return super().weighted(weights)
        cotangent = self.owners.scale(self.cotangent.to(weights.dtype), weights)
        return self._gradient(self.x.to(weights.dtype), cotangent, 1).reshape(self.rows, -1)

    def for_two_passes(self, dtype: torch.dtype) -> JacobianBlock:
        is_small = 3 * self.numbers < self.x.numel() + self.cotangent.numel()
        return DenseBlock(self.dense(dtype)) if is_small and not self.skips_tokens else self

    def uncancelled_norms(self, dtype: torch.dtype) -> Tensor | None:
        if self._is_rounded(dtype):
            return None
        # Each number of one factor meets `columns` numbers of the other, which is cut in patches.
        patched = self.cotangent if self.geometry["transposed"] else self.x
        of_token = _blocks.row_norms(self.x, dtype) * _blocks.row_norms(self.cotangent, dtype)
        return self.owners.norm(of_token) * math.sqrt(self.columns / math.prod(patched.shape[1:]))

    def _is_rounded(self, dtype: torch.dtype) -> bool:
        """Whether a weighted cotangent would round so differently as to spoil a clipped norm."""
        return dtype == torch.float32 and convolves_in_tf32(self.device)

    def _gradient(self, x: Tensor, cotangent: Tensor, copies: int) -> Tensor:
        weight = x.new_empty(copies * self.rows, *self.shape[1:])  # Only its shape is read.
        wanted = False, True, False
        return torch.ops.aten.convolution_backward(  # type: ignore[no-any-return]
            cotangent, x, weight, None, *self.geometry.values(), copies * self.groups, wanted
        )[1]


class NormalisationRule(AtenRule):
    """`normalised * weight + bias`, in a layer, RMS, group or batch norm."""

    kinds: ClassVar = dict.fromkeys(
        (
            *("NativeLayerNorm", "FusedRmsNorm", "NativeGroupNorm", "NativeBatchNorm"),
            *("NativeBatchNormLegitNoTraining", "CudnnBatchNorm", "MiopenBatchNorm"),
        ),
        (1, 2),
    )
    x: Tensor

    def __init__(self, node: Node, slots: Collection[int]) -> None:
        super().__init__(node, slots)
        kind, self.x = kind_of(node), saved(node, "input")
        self.per_channel = "Layer" not in kind and "Rms" not in kind
        self.mixes_token = not self.per_channel
        if not self.per_channel:
            self.width = math.prod(saved(node, "normalized_shape"))
        if "Rms" in kind:
            self.scale = saved(node, "result1")
            self.mean = torch.zeros_like(self.scale)
        elif "Batch" in kind and ("NoTraining" in kind or not saved(node, "training")):
            eps = saved(node, "eps" if kind.startswith("Native") else "epsilon")
            variance = _blocks.widened(saved(node, "running_var"))
            self.mean, self.scale = saved(node, "running_mean"), (variance + eps).rsqrt()
        else:
            self.mean, self.scale = saved(node, "result1"), saved(node, "result2")
        # A view of the input whose middle axis is that of the statistics.
        self.layout = len(self.x) if "Batch" in kind else 1, self.mean.numel(), -1

    def tokens(self, values: Tensor) -> Tensor:
        return values if self.per_channel else values.reshape(-1, self.width)

    def block(self, slot: int, cotangent: Tensor, owners: SampleIndex) -> JacobianBlock:
        if slot == 1:
            x = _blocks.widened(self.x).reshape(self.layout)
            normalised = (x - self.mean.reshape(-1, 1)).mul_(self.scale.reshape(-1, 1))
            cotangent = normalised.reshape(cotangent.shape).mul_(cotangent)
        return super().block(slot, _over_positions(cotangent), owners)


class BroadcastRule(AtenRule):
    """An operand that is repeated along some axes, each place on which is a token."""

    kinds: ClassVar = dict.fromkeys(
        ("Add", "Sub", "Mul", "Div", "Addcmul", "Where", "PreluKernel", "Expand", "Repeat"),
        (0, 1, 2),
    )
    takes_activations = mixes_token = False

    @classmethod
    def match(
        cls, node: Node, slots: list[int], activations: Collection[Node | None]
    ) -> list[Self]:
        result, edges = outputs_of(node)[0].shape, node.next_functions
        repeated: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for slot in slots:
            shape = _shape_at(node, slot)
            is_statistic = edges[slot][0] in activations and shape[-1:] != result[-1:]
            if math.prod(shape) < math.prod(result) and not is_statistic:
                repeated[*shape].append(slot)
        return [cls(node, alike, list(shape)) for shape, alike in repeated.items()]

    def __init__(self, node: Node, slots: Collection[int], shape: list[int]) -> None:
        super().__init__(node, slots)
        result = outputs_of(node)[0].shape
        shape = [1] * (len(result) - len(shape)) + shape
        # Each axis is split in two, copies and then the operand's own, which also covers `repeat`.
        self.split = [
            n for whole, own in zip(result, shape, strict=True) for n in (whole // own, own)
        ]
        self.order = [*range(0, len(self.split), 2), *range(1, len(self.split), 2)]
        self.width = math.prod(shape)

    def tokens(self, values: Tensor) -> Tensor:
        return values.reshape(self.split).permute(self.order).reshape(-1, self.width)

    def block(self, slot: int, cotangent: Tensor, owners: SampleIndex) -> JacobianBlock:
        if kind_of(self.node) not in ("Expand", "Repeat"):
            # The node returns a gradient for each element, and leaves the sum to the engine.
            cotangent = self.tokens(self.node(self.cotangents[0])[slot])  # type: ignore[operator]
        return super().block(slot, cotangent, owners)


class FusedCellRule(AtenRule):
    """The gates of torch's LSTM or GRU cell on a GPU, where one kernel also adds the biases."""

    # The gates that each bias is added to are three slots before it.
    kinds: ClassVar = {"ThnnFusedLstmCell": (3, 4), "ThnnFusedGruCell": (3, 4)}

    def __init__(self, node: Node, slots: Collection[int]) -> None:
        # The node gives no gradient to gates that need none.
        super().__init__(node, [s for s in slots if node.next_functions[s - 3][0] is not None])

    def sketch(self, cotangents: Cotangents) -> Tensor:
        return project(_blocks.joined([each for each in cotangents if each is not None], 1))

    def blocks(self, of_token: Array, count: int) -> dict[int, JacobianBlock]:
        gradients = self.node(*self.cotangents)  # type: ignore[operator]
        owners = SampleIndex(of_token, count, outputs_of(self.node)[0].device)
        return {slot: DenseBlock(owners.sum(gradients[slot - 3])) for slot in self.slots}


def _over_positions(values: Tensor) -> Tensor:
    return values if values.ndim == 2 else _blocks.widened(values).flatten(2).sum(2)


def _shape_at(node: Node, slot: int) -> list[int]:
    return output_of(node.next_functions[slot]).shape  # type: ignore[arg-type]
