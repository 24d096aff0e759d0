"""A tracer's calls of torch, in a form that can be run. Importing this imports Dynamo."""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._dynamo.comptime import comptime

from backsweep._torch._trees import is_opaque_to_torch, tree_leaves, tree_map

# The function, its arguments, its keywords and the tensors that it made.
Call: TypeAlias = tuple[Any, Any, Any, list[Tensor]]
_Inspector: TypeAlias = Callable[[list[Tensor], list[Call], list[Tensor]], None]
# The calls that take a forward graph first, and how many arguments come before its operands.
_SUBGRAPHS = {"autograd_function_apply": 2, "invoke_subgraph": 2, "tag_activation_checkpoint": 1}


def inspect_calls(
    inspector: _Inspector, start: Tensor, inputs: list[Tensor], outputs: list[Tensor]
) -> None:
    """Under Dynamo, run `inspector(inputs, calls, outputs)` at compile time, on fake tensors.

    Args:
        start: a tensor that was made just before the first of the calls.
    """
    comptime(_inspect)


def _inspect(context: Any) -> None:
    def examples(tree: Any) -> Any:
        return torch.fx.node.map_arg(tree, lambda node: node.meta.get("example_value"))

    def subgraph(node: Any, made: list[Tensor]) -> Callable[..., list[Tensor]]:
        tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
        return _as_function(tracer.output.nn_modules[node.target], len(made))

    nodes, calls = list(context.graph().nodes), list[Call]()
    if (start := context.get_local("start").as_proxy().node) not in nodes:  # a graph break
        return
    for node in nodes[nodes.index(start) + 1 :]:
        made = [each for each in tree_leaves([examples(node)]) if isinstance(each, Tensor)]
        if node.op.startswith("call_") and (made or node.target is operator.setitem):
            is_method = node.op == "call_method"
            function = getattr(Tensor, node.target, None) if is_method else node.target
            args, kwargs = examples(node.args), dict(examples(node.kwargs))
            if count := _SUBGRAPHS.get(getattr(function, "__name__", "")):
                function, args, kwargs = subgraph(node.args[0], made), args[count:], {}
            elif function is torch.ops.higher_order.cond:  # as for a predicate that is false
                function, args = subgraph(node.args[2], made), args[3]
            calls.append((function, args, kwargs, made))
    inputs, outputs = (
        [examples(each.node) for each in context.get_local(name).as_proxy()]
        for name in ("inputs", "outputs")
    )
    context.get_local("inspector").as_python_constant()(inputs, calls, outputs)


def _as_function(body: torch.fx.GraphModule, results: int) -> Callable[..., list[Tensor]]:
    """Return a function that runs `body`. It is named by its code, since names tell calls apart."""

    def run(*args: Any) -> list[Tensor]:
        # A custom function's graph ends by turning grad mode on, and returns what it saves last.
        with torch.no_grad():
            return [x for x in tree_leaves([body(*args)]) if isinstance(x, Tensor)][:results]

    run.__name__ = body.print_readable(print_output=False)
    return run


def with_zeros(tree: Any) -> Any:
    """Return `tree` on the CPU, with the example's sizes, and real zeros for its tensors.

    No guard is added, so the sizes stay dynamic.
    """
    tensors: dict[int, Tensor] = {}

    def real(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            if id(leaf) not in tensors:
                tensors[id(leaf)] = torch.zeros(real(leaf.shape), dtype=leaf.dtype, device="cpu")
            return tensors[id(leaf)]
        if isinstance(leaf, torch.SymInt | torch.SymFloat | torch.SymBool):
            return leaf.node.hint
        if isinstance(leaf, slice):
            return slice(real(leaf.start), real(leaf.stop), real(leaf.step))
        if isinstance(leaf, torch.Size):
            return tuple(map(real, leaf))
        return torch.device("cpu") if isinstance(leaf, torch.device) else leaf

    return tree_map(real, tree, is_leaf=is_opaque_to_torch)
