"""Prepared layers, which hand Opacus their per-sample gradients through a parameter proxy.

Opacus hooks each module that owns parameters, and reads the gradient of its first output. That
misses a recurrent layer's final state. So the layer passes those hooks on to a proxy, whose one
output is a copy of the parameters for each sample. The gradient of that output is what Opacus
wants, and the tape supplies it. The proxy is not a child, so no parameter changes its name.

Stored pickles of prepared models name this module, so it keeps its name.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.utils.rnn import PackedSequence
from torch.utils.hooks import RemovableHandle

from backsweep import _torch
from backsweep._dynamo import dynamo_disabled
from backsweep.integrations._row_order import RowOrder, row_order_of
from backsweep.nn import GRU, LSTM, RNN
from backsweep.nn._inputs._lengths import Lengths
from backsweep.nn._inputs._nested import filled, tensors_of
from backsweep.nn._inputs._tokens import Resets, TokenInput, read_tokens
from backsweep.nn._layers import LayerBase, run_layer
from backsweep.nn._opacus import WITHIN_A_WHOLE, refuse_opacus
from backsweep.per_sample._tape import record_unobserved


class ParameterProxy(nn.Module):
    """A layer's trainable parameters, flattened and repeated for each sample.

    Opacus takes the batch from axis 0 or 1, by its own `batch_first`, and may swap the two. The
    input [B, B, 0] and the output [1, 1, B, P] read the same either way.
    """

    max_batch_len: int  # Opacus sets it
    row_order: RowOrder

    def forward(self, rows: Tensor) -> Tensor:
        flat = torch.cat([p.reshape(-1) for p in _trainable(self)])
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
    return {p: part.reshape(len(rows), *p.shape) for p, part in zip(parameters, parts, strict=True)}


class PreparedLayer(LayerBase):
    """What the three prepared layers share."""

    _proxy: ParameterProxy

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_spread" in state:  # an early pickle
            state["_proxy"] = state.pop("_spread")
            state.setdefault("_unprepared", type(self).__bases__[-1])
        super().__setstate__(state)

    def register_forward_hook(self, hook: Any, **options: Any) -> RemovableHandle:
        if _is_from_opacus(hook):
            self._proxy.row_order = row_order_of(hook.__self__)
            return self._proxy.register_forward_hook(hook, **options)
        return super().register_forward_hook(hook, **options)

    def register_full_backward_hook(self, hook: Any, prepend: bool = False) -> RemovableHandle:
        if _is_from_opacus(hook):
            return self._proxy.register_full_backward_hook(hook, prepend)
        return super().register_full_backward_hook(hook, prepend)

    def _forward_in_sweeps(self, *arguments: Any) -> tuple[Any, list[Tensor]]:
        if torch.is_grad_enabled() and _torch.has_hooks(self._proxy) and _trainable(self):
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
            raise ValueError(
                "input has no batch axis, so Opacus would take all such calls for one sample. "
                "Pass the whole batch, padded, with lengths=."
            )

        def laid_out(data: Tensor) -> Tensor | PackedSequence:
            return data if layout.packed is None else PackedSequence(data, *layout.packed[1:])

        def run(data: Tensor, *initial: Tensor) -> list[Tensor]:
            output, final = run_layer(self, laid_out(data), filled(hx, initial), lengths, reset)
            return [_data(output), *final]

        for name, parameter in self.named_parameters():
            self._proxy.register_parameter(name, parameter)
        rows = _trainable(self)[0].new_empty(layout.batch, layout.batch, 0).requires_grad_()
        proxy = self._proxy.train(self.training)
        # Opacus would wait for the backward pass of a checkpoint's second run too.
        is_repeat = _torch.in_backward() and _torch.has_saved_tensor_hooks()
        copies = proxy.forward(rows) if is_repeat else proxy(rows)
        samples, order = _samples_of_output(layout), proxy.row_order
        inputs = _data(input), *tensors_of(hx)
        output, *final = _ProxyGradient.apply(self, samples, run, copies, *inputs)
        order.add(self, output, samples.view(*output.shape[:-1], 1), layout.batch)
        of_state = torch.arange(layout.batch, device=samples.device).unsqueeze(1)
        for state in final:
            order.add(self, state, of_state, layout.batch)
        return laid_out(output), final


class PrivateRNN(PreparedLayer, RNN):
    pass


class PrivateGRU(PreparedLayer, GRU):
    pass


class PrivateLSTM(PreparedLayer, LSTM):
    pass


class _ProxyGradient(torch.autograd.Function):
    """One call of a layer, on a graph of its own, so that the tape sees no other call or hook."""

    @staticmethod
    def forward(
        ctx: Any,
        layer: PreparedLayer,
        samples: Tensor,
        run: Callable[..., list[Tensor]],
        copies: Tensor,
        *inputs: Any,
    ) -> tuple[Tensor, ...]:
        leaves = [
            value.detach().requires_grad_() if is_needed else value
            for value, is_needed in zip(inputs, ctx.needs_input_grad[4:], strict=True)
        ]
        with torch.enable_grad(), record_unobserved(layer) as ctx.tape:
            results = run(*leaves)
        ctx.save_for_backward(copies, *leaves, *results)
        ctx.row_order, ctx.samples = layer._proxy.row_order, samples
        return tuple(result.detach().clone() for result in results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        copies, *saved = ctx.saved_tensors
        leaves, results = saved[: -len(cotangents)], saved[-len(cotangents) :]
        dtype = torch.promote_types(copies.dtype, torch.float32)
        with torch.enable_grad():
            output, *final = (
                (result.to(dtype) * cotangent).sum(-1)
                for result, cotangent in zip(results, cotangents, strict=True)
            )
            losses = torch.cat(final).sum(0).index_add(0, ctx.samples, output.flatten())
        if ctx.row_order.is_probing:
            rows = None
        elif not len(ctx.samples):
            rows = torch.zeros_like(copies)
        else:
            parts = ctx.tape.gradients(losses).values()
            rows = torch.cat([part.flatten(1) for part in parts], 1).view(copies.shape)
        needs = ctx.needs_input_grad[4:]
        wanted = [leaf for leaf, is_needed in zip(leaves, needs, strict=True) if is_needed]
        found = iter(
            # The graph goes with the saved tensors. Ghost clipping comes through it twice.
            torch.autograd.grad(
                losses, wanted, torch.ones_like(losses), retain_graph=True, materialize_grads=True
            )
            if wanted
            else ()
        )
        return None, None, None, rows, *(next(found) if is_needed else None for is_needed in needs)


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
