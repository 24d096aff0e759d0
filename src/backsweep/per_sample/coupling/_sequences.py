"""Two layers that take one batch of sequences, and give its tokens to different samples.

A recurrent layer has its own layout, time first and perhaps packed or masked, and a loop takes a
step at a time. So tokens are matched by their values, not by their places.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from backsweep.per_sample._graph import LossGraph
from backsweep.per_sample._readback import Array, fetch
from backsweep.per_sample.jacobian._sample_index import NO_OWNER
from backsweep.per_sample.rules._base import TapeRule
from backsweep.per_sample.rules._recurrent import SweepRule

_Calls: TypeAlias = list[tuple[TapeRule, Tensor, Array]]  # of one layer, with tokens and owners

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def crossed_sequences(
    graph: LossGraph, firsts: Sequence[tuple[TapeRule, Array]]
) -> TapeRule | None:
    """Return one such layer's rule, given the first layers and the owners of their inputs."""
    kinds = defaultdict[object, defaultdict[object, _Calls]](lambda: defaultdict(list))
    for rule, owners in firsts:
        reach = tuple(graph.reach.get(graph.edges[rule.node][slot][0]) for slot in rule.slots)
        for place, x in enumerate(rule.inputs):
            if x.is_floating_point() and x.itemsize in _INTEGERS and x.numel() % len(owners) == 0:
                layer = (rule if isinstance(rule, SweepRule) else reach), place
                kinds[x.numel() // len(owners), x.dtype, x.device][layer].append((rule, x, owners))
    for layers in kinds.values():
        pairs = [pair for pair in itertools.combinations(layers.values(), 2) if _may_cross(*pair)]
        compared = {id(calls): calls for pair in pairs for calls in pair}
        keys = dict(zip(compared, fetch(*map(_keys, compared.values())), strict=True))
        for pair in pairs:
            tokens = [(keys[id(calls)], np.concatenate([c[2] for c in calls])) for calls in pair]
            if _is_permuted(*tokens) or _is_permuted(*tokens[::-1]):
                return pair[1][0][0]
    return None


def _may_cross(first: _Calls, second: _Calls) -> bool:
    """Calls on the very same tensor are compared place by place, elsewhere."""
    (_, x, _), (_, other, _) = first[0], second[0]
    is_recurrent = any(
        len(calls) > 1 or isinstance(calls[0][0], SweepRule) for calls in (first, second)
    )
    is_same = (x.data_ptr(), x.shape, x.stride()) == (other.data_ptr(), other.shape, other.stride())
    return is_recurrent and not (is_same and len(first) == len(second) == 1)


def _keys(calls: _Calls) -> Tensor:
    """Return a hash of each token's bits. Sums of integers do not depend on their order."""
    tokens = torch.cat([x.detach().reshape(len(owners), -1) for _, x, owners in calls])
    odd = torch.arange(1, 2 * tokens.shape[1], 2, device=tokens.device).pow(5)
    return (tokens.view(_INTEGERS[tokens.itemsize]) * odd).sum(1)


def _is_permuted(some: tuple[Any, Array], others: tuple[Any, Array]) -> bool:
    """Whether most of `some` tokens are among the `others`, and there have another owner.

    Words that many samples have show nothing, and nor does padding. Every sample must be found:
    in windows of one series, a sample's future is the next one's past, but the last one's is not.
    """
    keys, owners = (each[(some[1] != NO_OWNER) & (some[0] != 0)] for each in some)
    distinct, first, inverse = np.unique(others[0], return_index=True, return_inverse=True)
    owner = others[1][first]
    owner[inverse[owner[inverse] != others[1]]] = NO_OWNER
    places = np.searchsorted(distinct, keys).clip(max=len(distinct) - 1)
    is_known = (distinct[places] == keys) & (owner[places] != NO_OWNER)
    is_most = 2 * np.count_nonzero(is_known) > max(len(keys), 2)
    is_each = np.isin(owners, owners[is_known]).all()
    return bool(is_most and is_each and (owner[places] != owners)[is_known].any())
