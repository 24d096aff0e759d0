"""Which rows the elements of an ATen operation's result depend on, given those of its operands.

A label is 0 for a constant, i + 1 for row i, or `UNSEEN`. The rules read shapes and constant
indices, never the data, so they hold for any batch of that shape. An operation without a rule makes
each element depend on all that it was given.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backsweep import _torch
from backsweep.compiler.ir._operators import traits_of
from backsweep.compiler.tracing.unbatching._translator import _is_pointwise

UNSEEN = math.inf  # memory that no rule has filled


class Mixing(Exception):
    """An element would depend on two rows."""


class Operand(NamedTuple):
    labels: Tensor  # of its shape, in float32 on the CPU
    value: Tensor


_Given = dict[str, Any]  # an operation's arguments by name, with an `Operand` for each tensor
_Rule = Callable[[str, _Given, torch.Size], Tensor]  # labels that broadcast to a result's shape


def _compact(labels: Tensor) -> Tensor:
    return labels[tuple(slice(None if step else 1) for step in labels.stride())]


def _checked(joined: Tensor, parts: Iterable[Tensor]) -> Tensor:
    if any(((part != joined) & (part != 0) & (joined != UNSEEN)).any() for part in parts):
        raise Mixing
    return joined


def has_data(labels: Tensor) -> bool:
    return bool(_compact(labels).any())


def join(parts: Iterable[Tensor]) -> Tensor:
    """Combine element by element, with broadcasting."""
    parts = [part for part in map(_compact, parts) if part.any()] or [torch.zeros(()).float()]
    return parts[0] if len(parts) == 1 else _checked(functools.reduce(torch.maximum, parts), parts)


def merge(labels: Tensor, axes: Iterable[int]) -> Tensor:
    """Combine along `axes`, which are kept with size 1."""
    if not labels.ndim or not (axes := [axis % labels.ndim for axis in axes]):
        return labels
    shape = [1 if axis in axes else size for axis, size in enumerate(labels.shape)]
    if not (labels := _compact(labels)).numel():
        return labels.new_zeros(shape)
    return _checked(labels.amax(axes, keepdim=True), [labels]).expand(shape)


def _leading(labels: Tensor, count: int) -> Tensor:
    """Combine along all but the first `count` axes, which alone remain."""
    return merge(labels, range(count, labels.ndim)).reshape(labels.shape[:count])


def _padded(labels: Tensor, rank: int) -> Tensor:
    return labels.reshape(*labels.shape, *[1] * (rank - labels.ndim)) if labels.ndim else labels


def _operands(given: _Given) -> list[tuple[str, Tensor]]:
    lists = {key: value if type(value) is list else [value] for key, value in given.items()}
    return [(key, x.labels) for key, xs in lists.items() for x in xs if isinstance(x, Operand)]


def _whole(given: _Given, but: Iterable[str] = ()) -> Tensor:
    return join(_leading(labels, 0) for key, labels in _operands(given) if key not in but)


def without_rule(name: str, given: _Given, shape: torch.Size) -> Tensor:
    return _whole(given)


def _pointwise(name: str, given: _Given, shape: torch.Size) -> Tensor:
    return join(labels for _, labels in _operands(given)) if shape else _whole(given)


def _overwriting(name: str, given: _Given, shape: torch.Size) -> Tensor:
    # The first argument of `bernoulli` is a probability, unless it is given another.
    is_read = name == "bernoulli" and "p" not in given
    return join(labels for key, labels in _operands(given) if key != "self" or is_read)


def _of_each_element(name: str, given: _Given, shape: torch.Size) -> Tensor:
    return join([given["self"].labels, _whole(given, ["self", "noise"])])


def _along_axes(name: str, given: _Given, shape: torch.Size) -> Tensor:
    if name in ("max", "min") and "other" in given:
        return _pointwise(name, given, shape)
    labels = join(labels for _, labels in _operands(given))
    labels = labels.expand(torch.broadcast_shapes(*(x.shape for _, x in _operands(given))))
    axes = given.get("dim", -1 if name in _LAST_AXIS else None)
    axes = [axes] if isinstance(axes, int) else axes or range(labels.ndim)
    merged = merge(labels, axes)
    return merged.squeeze(tuple(axes)) if len(shape) < labels.ndim else merged


def _layer_norm(name: str, given: _Given, shape: torch.Size) -> Tensor:
    lines = merge(given["input"].labels, range(-len(given["normalized_shape"]), 0))
    return join([lines, _whole(given, ["input"])])


def _batch_norm(name: str, given: _Given, shape: torch.Size) -> Tensor:
    """Instance norm is one in train mode, with a channel for each row and feature."""
    labels = given["input"].labels
    if shape != labels.shape:
        return torch.tensor(UNSEEN)
    axes = [0, *range(2, labels.ndim)] if given.get("training") else []
    if axes and given.get("running_mean") is not None:
        raise Mixing
    return join([merge(labels, axes), _whole(given, ["input"])])


def _by_first_axis(name: str, given: _Given, shape: torch.Size) -> Tensor:
    batched = {key: x for key, x in _operands(given) if key in _BATCHED}
    first = next(iter(batched.values()))
    if not shape or shape[0] != len(first):
        return torch.tensor(UNSEEN)
    rows = [_leading(x, int(x.ndim == first.ndim or "attn" not in k)) for k, x in batched.items()]
    return _padded(join([*rows, _whole(given, batched)]), len(shape))


def _by_matrix(name: str, given: _Given, shape: torch.Size) -> Tensor:
    first, *others = (labels for _, labels in _operands(given))
    # `solve` takes a batch of vectors too.
    ranks = [
        x.ndim - 2 + (name == "_linalg_solve_ex" and x.shape == first.shape[:-1]) for x in others
    ]
    pairs = zip([first, *others], [first.ndim - 2, *ranks], strict=True)
    parts = [_leading(labels, max(rank, 0)) for labels, rank in pairs]
    return _padded(
        join(parts).expand(torch.broadcast_shapes(*(x.shape for x in parts))), len(shape)
    )


def _sweep(name: str, given: _Given, shape: torch.Size) -> Tensor:
    """A recurrent layer, whose tensors are time-major, with or without an axis of steps."""
    if given.get("schedule_batch_sizes") is not None or given.get("batch_sizes"):
        return _whole(given)
    batch = given["batch"] if "batch" in given else given["input"].labels.shape[1]
    batched = {key: x for key, x in _operands(given) if "weight" not in key and "bias" not in key}
    if "batch" in given and any(x.ndim > 2 for _, x in _operands(given)):  # It has groups.
        return _whole(given)
    if len(shape) < 2:
        return torch.tensor(UNSEEN)
    steps = (x.reshape(-1, batch, x.shape[-1] if x.ndim > 1 else 1) for x in batched.values())
    rows = join([*(merge(x, [0, 2])[0] for x in steps), _whole(given, batched)])
    return rows.expand(batch, 1).repeat(shape[-2] // batch, 1)


def _product(name: str, given: _Given, shape: torch.Size) -> Tensor:
    *added, left, right = (labels for _, labels in _operands(given))
    if right.ndim == 1:
        return join([*added, _leading(left, 1), _leading(right, 0)])
    return join([*added, merge(left, [-1]), merge(right.mT if "dist" in name else right, [-2])])


def _trilinear(name: str, given: _Given, shape: torch.Size) -> Tensor:
    parts = []
    for number in "123":
        labels = given[f"i{number}"].labels
        labels = functools.reduce(torch.unsqueeze, sorted(given[f"expand{number}"]), labels)
        parts.append(merge(labels, given["sumdim"]).squeeze(given["sumdim"]))
    return join(parts)


def _collected(labels: Tensor, places: Tensor, new: Tensor) -> Tensor:
    """Combine `new` into the flat `labels`, at `places`."""
    places, new = places.flatten(), new.expand(places.shape).flatten()
    result = labels.scatter_reduce(0, places, new, "amax")
    _checked(result[places], [labels[places], new])
    return result


def _bags(name: str, given: _Given, shape: torch.Size) -> Tensor:
    if len(shape) < 2:
        return torch.tensor(UNSEEN)
    if has_data(given["offsets"].labels) or given.get("scale_grad_by_freq"):
        return _whole(given)
    offsets, ids = given["offsets"].value.cpu(), ("indices", "per_sample_weights")
    bags = torch.bucketize(torch.arange(len(given["indices"].value)), offsets, right=True) - 1
    new = join([_whole(given, ids), *(x for key, x in _operands(given) if key in ids)])
    return _collected(new.new_zeros(len(offsets)), bags, new)[: shape[0], None]


def _indices(name: str, given: _Given) -> list[Operand | None]:
    """Return the subscript of any indexing operation: an entry for each of the leading axes."""
    if "indices" in given:
        listed = given["indices"] if type(given["indices"]) is list else [given["indices"]]
        return [part for index in listed for part in _without_mask(index)]
    index, axis = given["index"], given["dim"] % given["self"].labels.ndim
    if name.startswith("index"):
        return [*[None] * axis, Operand(*(x.reshape(-1) for x in index))]
    grid = torch.meshgrid(*map(torch.arange, index.value.shape), indexing="ij")
    return [index if i == axis else _constant(each) for i, each in enumerate(grid)]


def _constant(value: Tensor) -> Operand:
    return Operand(torch.zeros(()).float().expand(value.shape), value)


def is_mask(index: Operand | None) -> bool:
    return index is not None and index.value.dtype in (torch.bool, torch.uint8)


def _without_mask(index: Any) -> Sequence[Operand | None]:
    return [*map(_constant, index.value.nonzero().unbind(1))] if is_mask(index) else [index]


def _indexed(name: str, given: _Given, shape: torch.Size) -> Tensor:
    """An index that is data may reach any place along its axis."""
    source = given["weight" if name == "embedding" else "self"].labels
    written = [x for key, x in _operands(given) if key in ("src", "source", "values", "value")]
    if given.get("scale_grad_by_freq") or not source.ndim:
        return _whole(given)
    listed = given["indices"] if name == "index_put" else []
    if masks := [x.labels for x in listed if is_mask(x) and has_data(x.labels)]:
        if written[0].numel() > 1 or any(each is not None for each in listed[:-1]):
            return _whole(given)
        mask = _padded(masks[0], source.ndim - len(listed) + 1)
        return join([source, mask, _leading(written[0], 0)])
    indices = dict(enumerate(_indices(name, given)))
    chosen = {i: x.labels for i, x in indices.items() if x is not None and has_data(x.labels)}
    lines = merge(source, chosen)
    at = [
        slice(None) if x is None else x.value.cpu().long() * (i not in chosen)
        for i, x in indices.items()
    ]
    found = []
    for axis, labels in chosen.items():  # Take each index's labels to the elements that it picks.
        spread = _padded(labels.flatten(), lines.ndim - axis)
        spread = spread.expand(*lines.shape[:axis], -1, *lines.shape[axis + 1 :])
        own = torch.arange(labels.numel()).view(labels.shape)
        found.append(spread[*at[:axis], own, *at[axis + 1 :]])
    if name in _READS:
        picked = lines[*at]
        return join([picked, *found]).expand(picked.shape).reshape(shape)
    places = torch.arange(lines.numel()).view(lines.shape)[*at]
    if name.startswith("scatter"):
        written = [x[*map(slice, places.shape)] for x in written]
    written = [x.reshape(x.shape[max(x.ndim - places.ndim, 0) :]) for x in written]
    old = lines.flatten()
    if name == "index_put" and not (chosen or given.get("accumulate")):
        old = old.index_fill(0, places.flatten(), 0)
    return _collected(old, places, join([*written, *found])).view(lines.shape)


def _moved(name: str, given: _Given, shape: torch.Size) -> Tensor:
    """Torch moves the labels as it does the elements."""
    arguments = _torch.tree_map(
        lambda each: each.labels if isinstance(each, Operand) else each,
        [value for key, value in given.items() if (name, key) != ("constant_pad_nd", "value")],
        is_leaf=lambda each: isinstance(each, Operand),
    )
    return getattr(torch.ops.aten, name)(*arguments)  # type: ignore[no-any-return]


_READS = {"index", "index_select", "gather", "embedding"}
_LAST_AXIS = {"sort", "topk", "kthvalue", "mode", "glu", "multinomial", "_sample_dirichlet"}
_LAST_AXIS |= {"linalg_cross"}
_BATCHED = {"self", "input", "target", "grid", "query", "key", "value", "attn_mask", "attn_bias"}
_BATCHED |= {"input_gates", "hidden_gates", "hx", "cx"}
_NAMES: dict[_Rule, str] = {
    _pointwise: """_to_copy complex polar native_dropout poisson binomial _standard_gamma
        mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy
        binary_cross_entropy_with_logits masked_fill _conj_physical hardswish_backward
        hardtanh_backward hardsigmoid_backward""",
    _of_each_element: "bucketize rrelu_with_noise",
    _overwriting: "copy fill zero bernoulli uniform normal exponential random cauchy log_normal",
    _along_axes: """sum nansum mean prod amax amin aminmax max min argmax argmin any all logsumexp
        var std var_mean std_mean linalg_vector_norm norm count_nonzero median nanmedian _softmax
        _safe_softmax _log_softmax cumsum cumprod cummax cummin logcumsumexp _fft_r2c _fft_c2r
        _fft_c2c """
    + " ".join(_LAST_AXIS),
    _layer_norm: "native_layer_norm _fused_rms_norm",
    _batch_norm: """native_batch_norm _native_batch_norm_legit cudnn_batch_norm miopen_batch_norm
        _native_batch_norm_legit_no_training""",
    _by_first_axis: """convolution native_group_norm im2col col2im grid_sampler_2d grid_sampler_3d
        cudnn_grid_sampler nll_loss_forward _thnn_fused_lstm_cell _thnn_fused_gru_cell""",
    _by_matrix: """linalg_inv_ex linalg_cholesky_ex _linalg_solve_ex linalg_solve_triangular
        cholesky_solve linalg_matrix_exp _linalg_det _linalg_slogdet _linalg_eigh _linalg_svd
        linalg_qr""",
    _sweep: "backsweep::forward mkldnn_rnn_layer",
    _product: "mm bmm mv addmm baddbmm addmv _cdist_forward _euclidean_dist",
    _trilinear: "_trilinear",
    _bags: "_embedding_bag _embedding_bag_forward_only",
    _indexed: "index_put index_add index_copy index_fill scatter scatter_add scatter_reduce "
    + " ".join(_READS),
    _moved: """cat stack flip roll repeat tril triu diag_embed constant_pad_nd pixel_shuffle
        pixel_unshuffle select_scatter slice_scatter reflection_pad1d reflection_pad2d
        reflection_pad3d replication_pad1d replication_pad2d replication_pad3d""",
}
_RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}
_FAMILIES = (
    *("upsample_", "_upsample_", "_scaled_dot_product_", "max_pool", "avg_pool"),
    *("adaptive_max_pool", "adaptive_avg_pool", "_adaptive_avg_pool"),
)


@functools.cache
def rule_for(operation: Any) -> _Rule:
    name = traits_of(operation).name
    if name in _RULES:
        return _RULES[name]
    if name.startswith(_FAMILIES) and "backward" not in name:
        return _by_first_axis
    return _pointwise if _is_pointwise(name, operation) else without_rule
