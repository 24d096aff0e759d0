"""The machine that runs a driver as it is, in torch, on the whole batch."""

from collections.abc import Callable

import torch
from torch import Tensor

from backsweep.fusion._job import Job
from backsweep.fusion._machine import Body, Machine, Table, Weight


class _Table(Table):
    def __init__(self, tensor: Tensor, batch: int) -> None:
        self._tensor = tensor.detach().expand(batch, *tensor.shape[1:])

    def load(self, slot: Tensor | None = None) -> Tensor:
        table = self._tensor
        if slot is None:
            return table.clone()
        if not table.shape[1]:
            return table.new_zeros(len(table), *table.shape[2:])
        index, exists = self._index(slot)
        return table.gather(1, index).masked_fill(~exists, 0).squeeze(1)

    def store(self, value: Tensor, slot: Tensor | None = None, add: bool = False) -> None:
        table, value = self._tensor, value.detach().to(self._tensor.dtype)
        with torch.inference_mode(table.is_inference()):
            if slot is None:
                (table.add_ if add else table.copy_)(value.reshape(table.shape))
            elif table.shape[1]:
                index, exists = self._index(slot)
                old, value = table.gather(1, index), value.reshape(index.shape)
                table.scatter_(1, index, torch.where(exists, old + value if add else value, old))

    def _index(self, slot: Tensor) -> tuple[Tensor, Tensor]:
        slot = slot.view(-1, *[1] * (self._tensor.ndim - 1))
        index = slot.clamp(0, self._tensor.shape[1] - 1)
        return index.expand(-1, -1, *self._tensor.shape[2:]), index == slot


class _Weight(Weight):
    def __init__(self, weight: Tensor, is_trained: bool) -> None:
        self._weight = weight.detach()
        self.gradient = torch.zeros_like(self._weight if is_trained else self._weight[:0])

    def multiply(self, x: Tensor, transposed: bool = False) -> Tensor:
        return x @ (self._weight.T if transposed else self._weight)

    def add_gradient(self, cotangent: Tensor, x: Tensor) -> None:
        self.gradient.addmm_(x.flatten(0, 1).T, cotangent.flatten(0, 1))


class Plain(Machine):
    def __init__(self, job: Job) -> None:
        self.batch, self.device = job.batch, job.device
        self._job, self._gradients = job, list[Callable[[], Tensor]]()

    def run(self) -> list[Tensor]:
        """Return the gradients that the job wants."""
        with torch.inference_mode(False), torch.autocast(self.device.type, enabled=False):
            tables, parts = self._job.bind(self)
            self._run(lambda: self._job.drive(self, tables, parts))
        return [read() for read in self._gradients]

    def _run(self, driver: Body) -> None:
        driver()

    def table(self, tensor: Tensor, has_slots: bool) -> Table:
        return _Table(tensor, self.batch)

    def total(self, argument: Tensor) -> Table:
        total = argument.new_zeros(self.batch, argument.shape[1], dtype=torch.float64)
        self._gradients.append(lambda: total.sum_to_size(argument.shape))
        return _Table(total, self.batch)

    def weight(self, weight: Tensor, is_trained: bool) -> Weight:
        matrix = _Weight(weight, is_trained)
        if is_trained:
            self._gradients.append(lambda: matrix.gradient)
        return matrix

    def when(self, rows: Tensor, body: Body, otherwise: Body | None = None) -> None:
        if chosen := body if rows.any() else otherwise:
            chosen()

    def loop(self, rows: Callable[[], Tensor], body: Body) -> None:
        while rows().any():
            body()

    def halt(self, rows: Tensor) -> None:
        """There is only one group."""

    def copy(self, value: Tensor) -> Tensor:
        return value.clone(memory_format=torch.contiguous_format)

    def assign(self, target: Tensor, value: Tensor) -> None:
        target.copy_(value)
