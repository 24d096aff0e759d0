"""Prepared layers, which hand Opacus their per-sample gradients through a parameter proxy.

Opacus hooks each module that owns parameters, and reads the gradient of its first output. That
misses a recurrent layer's final state. So the layer passes those hooks on to a proxy, whose one
output is a copy of the parameters for each sample. The gradient of that output is what Opacus
wants, and the tape supplies it. The proxy is not a child, so no parameter changes its name.

Stored pickles of prepared models name this module, so it keeps its name.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.utils.rnn import PackedSequence
from torch.utils.hooks import RemovableHandle

from backsweep import _torch
from backsweep._dynamo import dynamo_disabled
from backsweep.integrations._row_order import RowOrder, mark_proxy, row_order_of
from backsweep.nn import GRU, LSTM, RNN
from backsweep.nn._inputs._lengths import Lengths
from backsweep.nn._inputs._nested import filled, tensors_of
from backsweep.nn._inputs._tokens import Resets, TokenInput, read_tokens
from backsweep.nn._layers import LayerBase, run_layer
from backsweep.nn._opacus import WITHIN_A_WHOLE, refuse_opacus
from backsweep.per_sample._tape import Tape, independent_gradients, record_unobserved

UNBATCHED = (
    "input has no batch axis, so Opacus would take all such calls for one sample. "
    "Pass the whole batch, padded, with lengths=."
)


class ParameterProxy(nn.Module):
    """A layer's trainable parameters, flattened and repeated for each sample.

    Opacus takes the batch from axis 0 or 1, by its own `batch_first`, and may swap the two. The
    input [B, B, 0] and the output [1, 1, B, P] read the same either way.
    """

    max_batch_len: int  # Opacus sets it
    row_order: RowOrder

    def forward(self, rows: Tensor) -> Tensor:
        flat = torch.cat([p.reshape(-1) for p in _trainable(self)])
        mark_proxy(flat)
        # PyTorch warns of a backward hook on a module whose input gets no gradient.
        return (flat + rows.sum()).expand(1, 1, len(rows), -1)


Spread = ParameterProxy  # its name in those pickles


def grad_sampler(proxy: ParameterProxy, _: object, gradient: Tensor) -> dict[nn.Parameter, Tensor]:
    """The rule that Opacus calls with the gradient of a `ParameterProxy`'s output."""
    rows, parameters = gradient[0, 0], _trainable(proxy)
    if len(rows) != proxy.max_batch_len:
        raise ValueError(
            f"A layer ran on batches of {len(rows)} and {proxy.max_batch_len}, so its rows cannot "
            "be matched to samples. Give every call the whole batch, with lengths= for rows that "
            "have ended, and run what is not trained on under torch.no_grad()."
        )
    parts = rows.split([p.numel() for p in parameters], 1)
    pairs = zip(parameters, parts, strict=True)
    return {p: part.reshape(len(rows), *p.shape).to(p.dtype) for p, part in pairs}


class RecordedCall(NamedTuple):
    """One call of a layer, on a graph of its own, so that the tape sees no other call or hook."""

    tape: Tape
    batch: int
    leaves: Sequence[Tensor]  # in place of the inputs
    results: Sequence[Tensor]
    samples: Sequence[Tensor]  # for each result, the sample at each place of its leading axes
    may_couple: bool = False  # whether the tape must check that it does not


class ProxyOwner(nn.Module):
    """A module that passes Opacus's hooks on to its proxy."""

    _proxy: ParameterProxy

    def register_forward_hook(self, hook: Any, **options: Any) -> RemovableHandle:
        if _is_from_opacus(hook):
            self._proxy.row_order = row_order_of(hook.__self__)
            return self._only("_forward_handle", self._proxy.register_forward_hook(hook, **options))
        return super().register_forward_hook(hook, **options)

    def register_full_backward_hook(self, hook: Any, prepend: bool = False) -> RemovableHandle:
        if _is_from_opacus(hook):
            handle = self._proxy.register_full_backward_hook(hook, prepend)
            return self._only("_backward_handle", handle)
        return super().register_full_backward_hook(hook, prepend)

    def _only(self, name: str, handle: RemovableHandle) -> RemovableHandle:
        """Opacus hooks a module once for each parent, and would count its gradients as often."""
        if earlier := vars(self._proxy).get(name):
            earlier.remove()
        vars(self._proxy)[name] = handle
        return handle

    def _uses_proxy(self) -> bool:
        return torch.is_grad_enabled() and _torch.has_hooks(self._proxy) and bool(_trainable(self))

    def _join(self, call: RecordedCall, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the results of `call`, as functions of `inputs` and of the proxy."""
        for name, parameter in self.named_parameters():
            self._proxy.register_parameter(name.replace(".", "/"), parameter)
        rows = _trainable(self)[0].new_empty(call.batch, call.batch, 0).requires_grad_()
        proxy = self._proxy.train(self.training)
        # Opacus would wait for the backward pass of a checkpoint's second run too.
        is_repeat = _torch.in_backward() and _torch.has_saved_tensor_hooks()
        copies = proxy.forward(rows) if is_repeat else proxy(rows)
        results: Sequence[Tensor] = _ProxyGradient.apply(call, proxy.row_order, copies, *inputs)
        for result, samples in zip(results, call.samples, strict=True):
            samples = samples.view(*samples.shape, *[1] * (result.ndim - samples.ndim))
            proxy.row_order.add(self, result, samples, call.batch)
        return results


class PreparedLayer(ProxyOwner, LayerBase):
    """What the three prepared layers share."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_spread" in state:  # an early pickle
            state["_proxy"] = state.pop("_spread")
            state.setdefault("_unprepared", type(self).__bases__[-1])
        super().__setstate__(state)

    def _forward_in_sweeps(self, *arguments: Any) -> tuple[Any, list[Tensor]]:
        if self._uses_proxy():
            return self._run_with_proxy(*arguments)
        if not _torch.has_hooks(self._proxy):  # Opacus may hook a module around it.
            refuse_opacus(self, WITHIN_A_WHOLE)
        return run_layer(self, *arguments)

    @dynamo_disabled
    def _run_with_proxy(
        self, input: Tensor | PackedSequence, hx: Any, lengths: Lengths | None, reset: Resets | None
    ) -> tuple[Any, list[Tensor]]:
        layout = read_tokens(input, None, None, self.input_size, self.batch_first)
        if not layout.batched:
            raise ValueError(UNBATCHED)

        def laid_out(data: Tensor) -> Tensor | PackedSequence:
            return data if layout.packed is None else PackedSequence(data, *layout.packed[1:])

        inputs = _data(input), *tensors_of(hx)
        data, *initial = leaves = as_leaves(inputs)
        with record_unobserved(self) as tape:
            output, final = run_layer(self, laid_out(data), filled(hx, initial), lengths, reset)
        results = _data(output), *final
        rows = torch.arange(layout.batch, device=data.device)
        samples = [_samples_of_output(layout).view(results[0].shape[:-1])]
        samples += [rows.expand(state.shape[:-1]) for state in final]
        call = RecordedCall(tape, layout.batch, leaves, results, samples)
        data, *final = self._join(call, inputs)
        return laid_out(data), final


class PrivateRNN(PreparedLayer, RNN):
    pass


class PrivateGRU(PreparedLayer, GRU):
    pass


class PrivateLSTM(PreparedLayer, LSTM):
    pass


class _ProxyGradient(torch.autograd.Function):
    """The node that stands for a `RecordedCall` in the model's graph."""

    @staticmethod
    def forward(
        ctx: Any, call: RecordedCall, row_order: RowOrder, copies: Tensor, *_: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(copies, *call.leaves, *call.results)
        ctx.call, ctx.row_order = call._replace(leaves=(), results=()), row_order
        ctx.set_materialize_grads(False)  # An unused state may be infinite.
        return tuple(result.detach().clone() for result in call.results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        (copies, *saved), call = ctx.saved_tensors, ctx.call
        leaves, results = saved[: -len(cotangents)], saved[-len(cotangents) :]
        dtype = torch.promote_types(copies.dtype, torch.float32)
        losses = copies.new_zeros(call.batch, dtype=dtype)
        with torch.enable_grad():
            for result, cotangent, samples in zip(results, cotangents, call.samples, strict=True):
                if cotangent is not None and result.numel():
                    wide = result.to(torch.promote_types(result.dtype, dtype))
                    terms = (wide * cotangent.conj()).real.reshape(samples.numel(), -1).sum(1)
                    losses = losses.index_add(0, samples.flatten(), terms.to(dtype))
        rows = None if ctx.row_order.is_probing else _gradient_of_copies(call, losses, copies)
        needs = ctx.needs_input_grad[3:]
        wanted = [leaf for leaf, is_needed in zip(leaves, needs, strict=True) if is_needed]
        found = iter(
            # The graph goes with the saved tensors. Ghost clipping comes through it twice.
            torch.autograd.grad(
                losses, wanted, torch.ones_like(losses), retain_graph=True, materialize_grads=True
            )
            if wanted and losses.requires_grad
            else map(torch.zeros_like, wanted)
        )
        return None, None, rows, *(next(found) if is_needed else None for is_needed in needs)


def _gradient_of_copies(call: RecordedCall, losses: Tensor, copies: Tensor) -> Tensor:
    reached = map(_torch.leaf_of, _torch.walk([losses.grad_fn]))
    if not any(isinstance(leaf, nn.Parameter) for leaf in reached):
        return torch.zeros_like(copies)
    tape = call.tape
    parts = independent_gradients(tape, losses) if call.may_couple else tape.gradients(losses)
    rows = torch.cat([part.reshape(call.batch, -1) for part in parts.values()], 1)
    return rows.view(copies.shape)


def as_leaves(inputs: Sequence[Tensor]) -> list[Tensor]:
    return [each.detach().requires_grad_() if each.requires_grad else each for each in inputs]


def _samples_of_output(layout: TokenInput) -> Tensor:
    """Return the sample that each of the output's feature vectors belongs to."""
    samples = torch.arange(layout.batch, device=layout.tokens.device)
    if layout.packed is not None:
        order = samples if layout.packed.sorted_indices is None else layout.packed.sorted_indices
        return torch.cat([order[:size] for size in layout.packed.batch_sizes.tolist()])
    if layout.batch_first:
        return samples.repeat_interleave(layout.steps)
    return samples.repeat(layout.steps)


def _data(sequences: Tensor | PackedSequence) -> Tensor:
    return sequences.data if isinstance(sequences, PackedSequence) else sequences


def _trainable(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def _is_from_opacus(hook: object) -> bool:
    owner = getattr(getattr(hook, "func", hook), "__self__", None)
    if not hasattr(owner, "capture_backprops_hook"):
        return False
    if getattr(owner, "force_functorch", False):
        raise ValueError(
            "grad_sample_mode='functorch' would bypass the rule for backsweep's layers. "
            "Pass grad_sample_mode='hooks' or 'ghost'."
        )
    return True
