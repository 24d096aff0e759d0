"""A program's pointwise operations as Triton expressions, which round as torch's kernels do."""

from collections.abc import Sequence

import torch

TYPES = {dtype: f"tl.{name}" for dtype, name in {
    torch.bool: "int8", torch.uint8: "uint8", torch.int8: "int8", torch.int16: "int16",
    torch.int32: "int32", torch.int64: "int64", torch.float32: "float32", torch.float64: "float64",
}.items()}  # fmt: skip
_INFIX = {"add": "+", "sub": "-", "mul": "*", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_INFIX |= {"eq": "==", "ne": "!=", "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_INFIX["bitwise_right_shift"] = ">>"
_ON_BOOLEANS = {"add": "{} | {}", "maximum": "{} | {}", "mul": "{} & {}", "minimum": "{} & {}"}
_ON_BOOLEANS["bitwise_not"] = "{} == 0"
_TEMPLATES = {
    **{name: f"{{}} {symbol} {{}}" for name, symbol in _INFIX.items()},
    "where": "tl.where({}, {}, {})",
    "maximum": "tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "minimum": "tl.where(({0} < {1}) | ({0} != {0}), {0}, {1})",
    "abs": "tl.abs({})",
    "neg": "{} * -1",  # Triton's own negation loses the sign of a zero.
    "bitwise_not": "~{}",
    "sdiv": "{} // tl.maximum({}, 1)",
    "srem": "{} % tl.maximum({}, 1)",
    "sigmoid": "libdevice.rcp_rn(1 + libdevice.exp({} * -1))",
}
_IN_LIBDEVICE = {"div": "div_rn", "sqrt": "sqrt_rn", "round": "rint"}


def expression(name: str, operands: Sequence[str], source: torch.dtype, target: torch.dtype) -> str:
    """Apply an operation, whose last operand has the dtype `source`."""
    if name == "copy":
        return _cast(operands[0], source, target)
    if source == torch.bool and name in _ON_BOOLEANS:
        return _ON_BOOLEANS[name].format(*operands)
    if name in _TEMPLATES:
        return _TEMPLATES[name].format(*operands)
    return f"libdevice.{_IN_LIBDEVICE.get(name, name)}({', '.join(operands)})"


def _cast(value: str, source: torch.dtype, target: torch.dtype) -> str:
    if source == target:
        return value
    if target == torch.bool:
        return f"{value} != 0"
    if source.is_floating_point and not target.is_floating_point:
        # What does not fit becomes the lowest integer, as on a CPU, and so no index in range.
        lowest = float(torch.iinfo(target).min)
        value = f"tl.where(tl.abs({value}) < {-lowest}, {value}, {lowest})"
    return f"{value}.to({TYPES[target]})"
