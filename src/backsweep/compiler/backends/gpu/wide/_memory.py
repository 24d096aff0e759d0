"""The tensors that hold a layout's arrays, for one block of steps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from backsweep.compiler.backends.features._arrays import Array, Operation
from backsweep.compiler.backends.gpu.wide._layout import Layout, Lifetime
from backsweep.compiler.backends.gpu.wide._routines import TILE


class BlockMemory:
    """Each array is a tensor [tiles, steps, groups, rows, n], which may be expanded along any axis
    but the last. A state has its two copies in the place of the steps.

    Args:
        tensors: the scan's inputs and results, each with an axis of `groups` or of 1 in front.
    """

    def __init__(self, layout: Layout, tensors: Sequence[Tensor], groups: int) -> None:
        self._layout, self._tensors, self._arrays = layout, tensors, dict[Array, Tensor]()
        _, self.steps, self.batch, _ = tensors[0].shape
        self.groups, self.device, self._states = groups, tensors[0].device, list[Tensor]()
        for initial in layout.scan.inputs(tensors).state:
            self._states.append(state := self._new(2, initial.shape[-1], initial.dtype, True))
            state[:, 0] = initial

    def pack_weights(self) -> None:
        """Copy those that a persistent kernel multiplies by."""
        for product, packed in self._layout.weights.items():
            self._arrays[packed] = self.weight(product).contiguous().view(1, 1, -1, 1, packed.size)

    def store_last_state(self) -> None:
        scan = self._layout.scan
        finals = scan.results(self._tensors[len(scan.ranks) :]).state
        for final, state in zip(finals, self._states, strict=True):
            final.copy_(state[0, self.steps & 1])

    def region(self, array: Array) -> list[int]:
        """Return its line of a kernel's table: see `REGION_WORDS`."""
        tensor, lifetime = self.array(array), self._layout.lifetimes[array]
        sizes = zip(tensor.shape[:4], tensor.stride(), strict=False)
        tile, step, group, row = (tensor.itemsize * apart * (n > 1) for n, apart in sizes)
        address = tensor.data_ptr()
        # A kernel counts the steps that it has done.
        is_next = lifetime is Lifetime.STATE and self._layout.is_next(array)
        if is_next or (lifetime is Lifetime.TOKEN and self._layout.scan.reverse):
            address, step = address + (tensor.shape[1] - 1) * step, -step
        return [address, tile, group, row, step]

    def array(self, array: Array) -> Tensor:
        if array not in self._arrays:
            self._arrays[array] = self._place(array)
        return self._arrays[array]

    def _place(self, array: Array) -> Tensor:
        layout, lifetime = self._layout, self._layout.lifetimes[array]
        if lifetime is Lifetime.STATE:
            return self._states[layout.state_part(array)]
        if array.constants is not None:
            values = layout.constant(array, array.constants, array.dtype, self.device)
            return values.view(1, 1, 1, 1, -1)
        if array.tensor is None:
            is_token = lifetime is Lifetime.TOKEN
            return self._new(self.steps if is_token else 1, array.size, array.dtype, not is_token)
        tensor = self._tensors[array.tensor]
        if layout.scan.offsets["weight"] <= array.tensor < len(layout.scan.ranks):  # a table
            return tensor.contiguous().flatten(1)[None, None, :, None]
        if tensor.stride(-1) != 1 and tensor.shape[-1] > 1:
            # The cotangent of a sum is one number, expanded: copy a row of it, not all.
            distinct = tensor[tuple(slice(None if x else 1) for x in tensor.stride()[:-1])]
            tensor = distinct.clone(memory_format=torch.contiguous_format).expand(tensor.shape)
        return tensor.transpose(0, 1)[None] if lifetime is Lifetime.TOKEN else tensor[None, None]

    def _new(self, steps: int, size: int, dtype: torch.dtype, is_reused: bool) -> Tensor:
        copies = self._layout.tiles if is_reused and size <= TILE.value else 1
        shape = copies, steps, self.groups, self.batch, size
        return torch.empty(shape, dtype=dtype, device=self.device)

    def lines(self, product: Operation) -> Tensor:
        """Return its left operand, [steps, groups, rows, lines, k]."""
        [(array, places)] = product.reads
        tensor = self.array(array)[0]
        steps = len(tensor) if product in self._layout.weights else self.steps
        tensor = tensor.expand(steps, self.groups, self.batch, -1)
        apart = int(places[-1, 0] - places[0, 0]) // max(len(places) - 1, 1)
        shape, strides = (*tensor.shape[:3], *places.shape), (*tensor.stride()[:3], apart, 1)
        return tensor.as_strided(shape, strides, tensor.storage_offset() + int(places[0, 0]))

    def weight(self, product: Operation) -> Tensor:
        """Return its right operand, [groups or 1, k, m]."""
        assert product.window is not None
        position, block, is_transposed, top, depth, left, width = product.window
        weight = self._tensors[self._layout.scan.offsets["weight"] + position]
        weight = weight[:, block] if weight.ndim == 4 else weight
        return (weight.mT if is_transposed else weight)[:, top : top + depth, left : left + width]
