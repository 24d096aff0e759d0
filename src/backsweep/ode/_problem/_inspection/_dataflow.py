"""Which of a trace's calls depend on time or on the state, and which reach its result.

Dependence is followed by storage, so views and writes through them need no rules.
"""

import functools
import operator
from typing import NamedTuple

from backsweep.ode._problem._inspection import _discontinuities as rules
from backsweep.ode._problem._inspection._trace import READS, CallTrace, TensorRef, TorchCall

TIME, STATE = 1, 2

_TEMPLATES = {"to", "type_as", "view_as", "expand_as", "reshape_as"}
_CHECKS = {"isnan", "isinf", "isfinite", "is_all_true"}  # The last is torch.distributions'.


class Flow(NamedTuple):
    """What a value depends on."""

    inputs: int = 0  # `TIME` and `STATE`, in any way
    smooth: int = 0  # those that it varies with between jumps
    calls: int = 0  # a bit for each call that jumps or has a kink
    is_cut: bool = False  # off from the state or a trained tensor, by `torch.tensor([...])`

    def joined(self, other: "Flow") -> "Flow":
        return Flow._make(map(operator.or_, self, other))


class Dataflow(NamedTuple):
    operands: list[Flow]  # of each call
    result: Flow
    jumps: list[int]  # the calls that jump with the inputs
    kinks: list[int]
    reached: int  # the bits of those that the result or Python gets
    branches: list[int]  # the calls by which Python takes a dependent boolean or integer
    escapes: int  # the inputs whose values Python takes in any other way
    has_other_kinks: bool  # that have no rule
    uses_autograd: bool
    is_plain: bool  # Every call is torch's own, and can be given another operand.

    @property
    def uses_time(self) -> bool:
        return bool(self.result.smooth & TIME)

    @property
    def escapes_time(self) -> bool:
        return bool(self.escapes & TIME)


def sources(call: TorchCall) -> tuple[int, ...]:
    """Return the operands whose values the call reads."""
    if call.name.endswith("_like") or call.name.startswith("new_"):
        return call.operands[1:]
    return call.operands[:1] if call.name in _TEMPLATES else call.operands


def _has_list(call: TorchCall) -> bool:
    """Whether any of its tensors is in a list."""
    args, kwargs = call.arguments(TensorRef)
    return len(call.operands) > sum(isinstance(x, TensorRef) for x in (*args, *kwargs.values()))


def _can_jump(trace: CallTrace, call: TorchCall) -> bool:
    if call.is_at_stops:
        return False
    if call.name in rules.CASTS:
        dtypes = [trace.tensors[each].dtype for each in call.results]
        return any(str(dtype).startswith(("torch.int", "torch.uint")) for dtype in dtypes)
    if call.name == "div":
        return dict(call.kwargs).get("rounding_mode") is not None
    return len(call.results) == 2 if call.name in rules.ORDERINGS else call.name in rules.JUMPS


@functools.lru_cache(256)
def dataflow(trace: CallTrace) -> Dataflow:
    entries, flows = trace.tensors, [Flow()] * len(trace.tensors)
    flows[:2] = Flow(TIME, TIME), Flow(STATE, STATE)
    operands, jumps, kinks, branches = [], [], [], []
    reached, escapes, has_other_kinks = 0, 0, False
    for index, call in enumerate(trace.calls):
        read = (flows[entries[each].storage] for each in sources(call))
        operands.append(flow := functools.reduce(Flow.joined, read, Flow()))
        # A custom function says itself what its derivative is.
        varies = flow.smooth and not call.is_custom
        is_real = varies and not any(entries[each].dtype.is_complex for each in call.operands)
        marked = flow._replace(calls=flow.calls | 1 << index)
        if is_jump := bool(is_real and _can_jump(trace, call)):
            jumps.append(index)
        if is_kink := bool(is_real and (call.name in rules.KINKS or call.name in rules.ORDERINGS)):
            kinks.append(index)
        has_other_kinks |= call.name in rules.OTHER_KINKS and bool(flow.smooth)
        if call.name in READS and flow.inputs:
            reached |= (marked if is_jump else flow).calls
            is_whole = not entries[call.operands[0]].dtype.is_floating_point
            if call.name in ("bool_of", "int_of") or (call.name == "item" and is_whole):
                branches.append(index)
            else:
                escapes |= flow.inputs
        if call.name in ("tensor", "as_tensor", "new_tensor") and _has_list(call):
            escapes |= flow.inputs  # It reads the tensors as numbers.
            is_cut = (flow.smooth & STATE or call.is_trained) and not call.is_custom
            flow = flow._replace(is_cut=flow.is_cut or bool(is_cut))
        for place, number in enumerate(call.results):
            entry = entries[number]
            # The values of a sort or a maximum do not jump. Only its indices do.
            is_sorted_value = is_jump and is_kink and not place
            result = marked if (is_jump or is_kink) and not is_sorted_value else flow
            is_inexact = entry.dtype.is_floating_point or entry.dtype.is_complex
            if not is_inexact or (is_jump and call.name in rules.STEPS):
                result = result._replace(smooth=0)
            if call.name not in _CHECKS:
                flows[entry.storage] = flows[entry.storage].joined(result)
    result = flows[entries[trace.result].storage]
    reached |= result.calls
    uses_autograd = any(call.name in ("grad", "requires_grad") for call in trace.calls)
    is_plain = not (uses_autograd or any(call.is_hidden or call.is_custom for call in trace.calls))
    traits = has_other_kinks, uses_autograd, is_plain
    return Dataflow(operands, result, jumps, kinks, reached, branches, escapes, *traits)
