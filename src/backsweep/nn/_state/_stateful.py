"""`Stateful`: a layer that carries its state from one call to the next."""

import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from backsweep import _torch
from backsweep._torch import Nested
from backsweep.kernels import to_device, to_host
from backsweep.nn._inputs._lengths import Lengths, read_lengths
from backsweep.nn._inputs._nested import check_rows, map_tensors, tensors_of, where_rows
from backsweep.nn._inputs._padded import PaddedInput, sizes_of
from backsweep.nn._inputs._tokens import read_reset
from backsweep.nn._layers import is_torch_layer
from backsweep.nn._opacus import BatchEndHook, under_opacus
from backsweep.nn._recurrence import Recurrence
from backsweep.nn._state._fingerprints import any_marked, find_pending, mark_pending
from backsweep.nn._state._layout import batch_axis, check_state, row_shapes, zero_row
from backsweep.nn._state._resets import as_restart, run_segments, run_with_pending
from backsweep.nn._state._single_step import fast_step, has_fast_step, restarted
from backsweep.nn._state._vmaps import EnclosingVmap, enclosing_vmaps, refuse_finished
from backsweep.recurrence import autocast_dtype


@dataclasses.dataclass
class CarriedState:
    """What a `Stateful` carries."""

    state: Any = None
    batch: int | None = None
    # Booleans [B]: the rows whose reset is pending, as they have taken no step since. They read the
    # initial state at their next step, because an optimiser may have moved it by then.
    pending: Tensor | None = None
    end: BatchEndHook | None = None  # under Opacus
    as_read: Any = None  # a copy of a state with pending rows that the user holds, and may edit
    vmaps: tuple[EnclosingVmap, ...] = ()


class Stateful(nn.Module):
    """Wrap a recurrent layer so that row i of each call continues row i of the one before.

    Choose it for truncated backpropagation through time, and for streaming. After `bs.reset` any
    batch size works. Until then another one raises `ValueError`; see `bs.keep`.

    Example:
        >>> rnn, x = bs.nn.Stateful(bs.nn.GRU(3, 8)), torch.randn(6, 2, 3)
        >>> chunks = [rnn(chunk) for chunk in x.split(2)]
        >>> torch.allclose(torch.cat(chunks), rnn.layer(x)[0], atol=1e-5)
        True

    Args:
        layer: an `RNN`, `GRU`, `LSTM` or `Recurrence`, which runs forwards only.
        learn_initial: make the state that rows start from a parameter.
        detach: stop gradients between calls, which is truncated backpropagation. With False they
            go back to the last `bs.reset` or `bs.detach`.
        initial: the state that rows start from, without its batch axis. By default it is zeros,
            or None for a cell of your own.

    References:
        Williams and Peng, "An Efficient Gradient-Based Algorithm for On-Line Training of Recurrent
        Network Trajectories", Neural Computation, 1990.
    """

    layer: Any

    def __init__(
        self,
        layer: nn.Module,
        learn_initial: bool = False,
        detach: bool = True,
        *,
        initial: Nested = None,
    ) -> None:
        super().__init__()
        if not isinstance(layer, Recurrence | nn.RNNBase):
            raise TypeError(
                "Stateful takes an RNN, GRU, LSTM or Recurrence, but got a "
                f"{type(layer).__name__}. Wrap a cell in bs.nn.Recurrence first."
            )
        option = "reverse" if isinstance(layer, Recurrence) else "bidirectional"
        if getattr(layer, option):
            raise ValueError(
                f"Stateful cannot wrap a layer with {option}=True: the backward direction "
                f"would need the chunks that have not come yet. Pass {option}=False."
            )
        self.layer, self.learn_initial, self.detach = layer, learn_initial, detach
        self._carried = CarriedState()
        if initial is not None:
            initial = check_state(layer, "initial", initial, [])
        elif learn_initial:
            initial = zero_row(layer)
        self._initial_form = map_tensors(lambda _: torch.empty(0, device="cpu"), initial)
        for index, tensor in enumerate(tensors_of(initial)):
            value, learns = tensor.detach().clone(), learn_initial and tensor.is_floating_point()
            setattr(self, f"initial_{index}", (nn.Parameter if learns else nn.Buffer)(value))

    @property
    def state(self) -> Nested:
        """The state that the next call starts from, as the layer returns it; None after a reset.

        A state that is assigned keeps its graph for the next call. Rows that had just been reset
        when it was read count as reset again, in an exact copy or slice of it.
        """
        carried, axis = self._synced(), batch_axis(self.layer)
        if carried.pending is not None:
            if self.learn_initial and _has_graph(carried.state):
                with torch.enable_grad():
                    start = self._initial(len(carried.pending))
                    carried.state = where_rows(carried.pending, start, carried.state, axis)
            carried.state = mark_pending(self, carried.state, carried.pending, axis)
            carried.as_read = map_tensors(lambda t: t.detach().clone(), carried.state)
        return carried.state

    @state.setter
    def state(self, state: Nested) -> None:
        if state is None:
            self._carried = CarriedState()
            return
        axis = batch_axis(self.layer)
        batch = next((t.shape[axis] for t in tensors_of(state) if t.ndim > axis), None)
        state = check_state(self.layer, "state", state, [1 if batch is None else batch])
        # Otherwise the values say all, or a graph says where the start's gradient goes.
        is_none = self._initial_form is None and isinstance(self.layer, Recurrence)
        searches = is_none or (self.learn_initial and not _has_graph(state))
        pending = None
        if searches and any_marked():
            pending = find_pending(self, state, self._initial(1), axis)
        self._carried = CarriedState(state, batch, pending)

    def forward(
        self,
        input: Nested,
        *,
        lengths: Lengths | None = None,
        reset: Tensor | PackedSequence | None = None,
    ) -> Nested:
        """Return the layer's output, and keep its state. Unbatched input is a batch of 1.

        Args:
            input: the next chunk, laid out as for the layer: [T, B, I] by default.
            lengths: as for the layer. A row's next call goes on from its last real step.
            reset: as for the layer, except that rows go back to the initial state.
        """
        batch_first = self.layer.batch_first
        if isinstance(input, Tensor) and input.ndim == 2 and row_shapes(self.layer):
            axis = 0 if batch_first else 1
            lengths = None if lengths is None else read_lengths(lengths, 1, False)
            reset = reset.unsqueeze(axis) if isinstance(reset, Tensor) else reset
            return self.forward(input.unsqueeze(axis), lengths=lengths, reset=reset).squeeze(axis)
        if is_torch_layer(self.layer) and not (lengths is None and reset is None):
            raise TypeError("torch.nn's layers take no lengths= or reset=. Call bs.convert(model).")
        steps, batch = sizes_of(input, batch_first)
        lengths = to_host(lengths) if isinstance(lengths, Tensor) else lengths
        state, pending = self._state_for(batch), self._carried.pending
        has_initial, is_cell = self._initial_form is not None, isinstance(self.layer, Recurrence)
        padded = functools.partial(PaddedInput, input, lengths, reset, batch_first)
        if has_initial and reset is not None and steps:
            start = self._initial(batch)
            if restart := as_restart(self.layer, lengths, reset, start):
                output, state = self.layer(input, state, lengths=lengths, reset=restart)
            else:
                output, state = run_segments(self.layer, padded(), state, start)
        elif is_cell and pending is not None and not has_initial and steps:
            output, state = run_with_pending(self.layer, padded(), state, pending)
        else:
            options = {"lengths": lengths, "reset": reset}
            given = {name: value for name, value in options.items() if value is not None}
            output, state = self.layer(input, state, **given)

        idle = None  # the rows whose reset is still pending
        was_reset = pending is not None or self._carried.state is None
        if was_reset and (has_initial or is_cell) and (lengths is not None or not steps):
            idle = read_lengths([0] * batch if lengths is None else lengths, batch, True) == 0
            idle = idle if pending is None else torch.logical_and(*_together(idle, pending))
        self._store(state, batch, idle)
        return output

    def step(self, input: Nested, *, reset: Tensor | None = None) -> Nested:
        """Take one time step, and return its output: [B, H], or [H].

        Args:
            input: [B, I], or [I].
            reset: booleans [B], or [] for [I]. These rows go back to the initial state first.
        """
        layer, is_tensor = _torch.own_modules(self)["layer"], isinstance(input, Tensor)
        if is_tensor and input.ndim == 2:
            if has_fast_step(layer, input) and (y := self._fast(layer, input, reset)) is not None:
                return y
        elif is_tensor and row_shapes(layer):
            if input.ndim != 1:
                raise ValueError(
                    f"input has shape {list(input.shape)}, but step takes one time step, "
                    "[batch, features]. For a sequence, call the module itself."
                )
            reset = None if reset is None else read_reset(reset, input.shape[:0]).unsqueeze(0)
            return self.step(input.unsqueeze(0), reset=reset).squeeze(0)
        time = 1 if layer.batch_first else 0
        chunk, options = map_tensors(lambda tensor: tensor.unsqueeze(time), input), {}
        if reset is not None:
            rows = torch.Size(sizes_of(chunk, layer.batch_first)[1:])
            # A copy, since the graph keeps it and the caller may write to theirs.
            options["reset"] = read_reset(reset, rows).unsqueeze(time).clone()
        return map_tensors(lambda tensor: tensor.squeeze(time), self.forward(chunk, **options))

    def extra_repr(self) -> str:
        return f"learn_initial={self.learn_initial}, detach={self.detach}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "state":  # nn.Module would take a Parameter as its own.
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        # A graph can be neither copied nor pickled, and a pickle must name no private class.
        carried, attributes = self._synced(), super().__getstate__()
        stored = {"state": carried.state, "batch": carried.batch, "fresh": carried.pending}
        del attributes["_carried"]
        return attributes | {"_live": map_tensors(Tensor.detach, stored)}  # type: ignore[no-any-return]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        stored = vars(self).pop("_live")
        self._carried = CarriedState(stored["state"], stored["batch"], stored["fresh"])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        carried = self._synced()
        state, pending = map_tensors(fn, (carried.state, carried.pending))
        super()._apply(fn, recurse)
        self._carried = dataclasses.replace(carried, state=state, pending=pending)
        return self

    def _fast(self, layer: Any, x: Tensor, reset: Tensor | None) -> Tensor | None:
        """Take a step of a built-in layer, or return None and change nothing."""
        carried, rows, is_lstm = self._carried, x.shape[0], layer.mode == "LSTM"
        if reset is not None:
            read_reset(reset, torch.Size([rows]))
        state, has_graph = carried.state, torch.is_grad_enabled()
        # Most steps need nothing that `_state_for` and `_store` see to, which would double them.
        is_plain = rows == carried.batch and carried.pending is None and not carried.vmaps
        if is_plain and has_graph:
            is_plain = not (
                (self.learn_initial and reset is None)
                or any(map(Tensor.is_inference, state if is_lstm else [state]))
                or "opacus" in sys.modules
                or _torch.in_backward()
            )
        state = state if is_plain else self._state_for(rows)
        parts = () if state is None else state if is_lstm else [state]
        if reset is not None and self._initial_form is not None:
            starts = [getattr(self, f"initial_{index}") for index in range(len(parts))]
            parts, reset = restarted(parts, reset, starts), None
        if (results := fast_step(layer, x, parts, reset)) is None:
            return None
        parts = list(map(Tensor.detach, results[1:])) if has_graph and self.detach else results[1:]
        state = tuple(parts) if is_lstm else parts[0]
        if is_plain:
            carried.state = state
        else:
            self._store(state, rows, None)
        return results[0]

    def _synced(self) -> CarriedState:
        """Return the carried state, in which a row that the user wrote to is no longer pending."""
        carried, axis = self._carried, batch_axis(self.layer)
        if carried.as_read is not None and carried.pending is not None:
            pairs = zip(tensors_of(carried.state), tensors_of(carried.as_read), strict=True)
            for now, then in pairs:
                same = (now == then.to(now)).movedim(axis, 0).unsqueeze(-1).flatten(1).all(1)
                carried.pending = torch.logical_and(*_together(carried.pending, same))
        carried.as_read = None
        return carried

    def _whole_model(self) -> nn.Module:
        """Return the model that was prepared for Opacus, or else this part of it."""
        return self.__dict__.get("_prepared_model", self)  # type: ignore[no-any-return]

    def _initial(self, batch: int) -> Any:
        """Return the initial state of `batch` rows, or None if there is only the layer's own."""
        names, axis = (f"initial_{index}" for index in itertools.count()), batch_axis(self.layer)

        def rows(_: Tensor) -> Tensor:
            row: Tensor = getattr(self, next(names))
            return row.unsqueeze(axis).expand(*row.shape[:axis], batch, *row.shape[axis:]).clone()

        return None if self._initial_form is None else map_tensors(rows, self._initial_form)

    def _state_for(self, batch: int) -> Any:
        """Return the state that a call on `batch` rows starts from."""
        carried = self._synced()
        if _torch.is_exported():
            raise RuntimeError(
                "A Stateful cannot be exported or traced, as the program would not carry its "
                "state. Export its layer, with the state as an input and an output."
            )
        if _torch.is_checkpointing():
            raise RuntimeError(
                "A Stateful cannot run inside a checkpoint, whose second run would start from the "
                "state that the first left. Checkpoint its layer, and pass the state yourself."
            )
        if carried.state is None:
            return self._initial(batch)
        refuse_finished(carried.vmaps)
        if carried.batch not in (batch, None):
            raise ValueError(
                f"The input has a batch of {batch}, but the state from earlier calls has "
                f"{carried.batch}. Call bs.reset(model) to start new sequences, or "
                "bs.keep(model, rows) to go on with some of these."
            )
        if carried.end is not None:
            carried.end.check(self._whole_model())
        state = carried.state
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            state = map_tensors(lambda t: t.clone() if t.is_inference() else t, state)
        rows = carried.pending
        if rows is None and self.learn_initial and torch.is_grad_enabled():
            # No row takes the initial state, but DDP wants every gradient, every time.
            rows = torch.zeros(batch, dtype=torch.bool, device=tensors_of(state)[0].device)
        if rows is None or self._initial_form is None:
            return state
        return where_rows(rows, self._initial(batch), state, batch_axis(self.layer))

    def _store(self, state: Any, batch: int, pending: Tensor | None) -> None:
        if self.detach:
            state = map_tensors(Tensor.detach, state)
        if not row_shapes(self.layer):
            state = map_tensors(Tensor.clone, state)  # It may hold input that the caller reuses.
            if self._carried.state is None and self._initial_form is not None:
                map_tensors(_check_same_shape, self._initial(batch), state)
        state, carried = map_tensors(self._out_of_autocast, state), self._carried
        carried.state, carried.batch, carried.pending = state, batch, pending
        carried.vmaps = enclosing_vmaps(state)
        if "opacus" in sys.modules and under_opacus(self._whole_model()):
            carried.end = carried.end or BatchEndHook()
            carried.end.watch(self._whole_model())

    def _out_of_autocast(self, tensor: Tensor) -> Tensor:
        """The next call may be outside it."""
        if tensor.dtype != autocast_dtype(tensor.device):
            return tensor
        return tensor.to(next(self.layer.parameters(), tensor).dtype)

    def _with_rows_reset(self, rows: Tensor) -> CarriedState:
        """Return the carried state after a reset of `rows`, which are booleans [B]."""
        carried = self._synced()
        refuse_finished(carried.vmaps)
        start = map_tensors(Tensor.detach, self._initial(len(rows)))
        state = where_rows(rows, start, carried.state, batch_axis(self.layer))
        if start is None and not isinstance(self.layer, Recurrence):
            return dataclasses.replace(carried, state=state)
        if carried.pending is not None:
            rows = torch.logical_or(*_together(rows, carried.pending))
        return dataclasses.replace(carried, state=state, pending=rows)

    def _with_rows_kept(self, rows: Tensor) -> CarriedState:
        """Return the carried state of `rows`, which are indices."""
        carried, axis = self._synced(), batch_axis(self.layer)
        refuse_finished(carried.vmaps)
        state = map_tensors(lambda t: check_rows(t, carried.batch, axis), carried.state)
        state = map_tensors(lambda t: t.index_select(axis, to_device(rows, t.device)), state)
        pending = map_tensors(lambda t: t[to_device(rows, t.device)], carried.pending)
        return CarriedState(state, len(rows), pending, carried.end, vmaps=carried.vmaps)


def _together(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return two masks on one device. That is the host only if both are there."""
    device = second.device if first.is_cpu else first.device
    return to_device(first, device), to_device(second, device)


def _has_graph(state: Any) -> bool:
    return any(tensor.requires_grad for tensor in tensors_of(state))


def _check_same_shape(start: Tensor, later: Tensor) -> None:
    if start.shape != later.shape:
        raise ValueError(
            f"initial= gave the cell a tensor of shape {list(start.shape)}, but it returned "
            f"{list(later.shape)}. Give the state of one row, without the batch axis."
        )
