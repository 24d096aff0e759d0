"""The equations of `kernels/_cells.py`, on tiles.

`z` is a tuple of blocks. A cell without a carry is given zeros for it, and returns them.
"""

import triton.language as tl

from backsweep.kernels.triton._jit import device_function


@device_function
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@device_function
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near zero, where the exponential form cancels, use Lambert's continued fraction."""
    square, decay, small = x * x, tl.exp(-2 * tl.abs(x)), tl.abs(x) < 0.125
    above = tl.where(small, x * (945 + square * (105 + square)), 1 - decay)
    below = tl.where(small, 945 + square * (420 + 15 * square), 1 + decay)
    return tl.where(x <= -0.125, -above, above) / below


@device_function
def _lstm(z: tl.tuple, c: tl.tensor) -> tl.tuple:
    i, f, g, o = _sigmoid(z[0]), _sigmoid(z[1]), _tanh(z[2]), _sigmoid(z[3])
    c_out = f * c + i * g
    return i, f, g, o, c_out, _tanh(c_out)


@device_function
def _gru(z: tl.tuple) -> tl.tuple:
    r = _sigmoid(z[0])
    return r, _sigmoid(z[1]), _tanh(z[2] + r * z[3])


@device_function
def step(z: tl.tuple, c: tl.tensor, CELL: tl.constexpr) -> tl.tuple:
    """Return the hidden value and the next carry."""
    if CELL == "LSTM":
        _, _, _, o, c_out, squashed = _lstm(z, c)
        m = o * squashed
    elif CELL == "GRU":
        _, u, n = _gru(z)
        m = n + u * (c - n)
        c_out = m
    elif CELL == "RNN_TANH":
        m, c_out = _tanh(z[0]), c
    else:
        m, c_out = tl.where(z[0] < 0, 0, z[0]), c
    return m, c_out


@device_function
def jvp(z: tl.tuple, c: tl.tensor, dz: tl.tuple, dc: tl.tensor, CELL: tl.constexpr) -> tl.tuple:
    """Return the tangents of the results of `step`."""
    if CELL == "LSTM":
        i, f, g, o, _, squashed = _lstm(z, c)
        dc_out = dz[0] * (g * i * (1 - i)) + dz[1] * (c * f * (1 - f))
        dc_out += dz[2] * (i * (1 - g * g)) + dc * f
        dm = dz[3] * (squashed * o * (1 - o)) + dc_out * (o * (1 - squashed * squashed))
    elif CELL == "GRU":
        r, u, n = _gru(z)
        dn = dz[0] * (z[3] * r * (1 - r)) + dz[2] + dz[3] * r
        dm = dn * ((1 - u) * (1 - n * n)) + dz[1] * ((c - n) * u * (1 - u)) + dc * u
        dc_out = dm
    else:  # A Jacobian of one entry is its own transpose.
        pulled, dc_out = vjp(z, c, dz[0], dc, CELL)
        dm = pulled[0]
    return dm, dc_out


@device_function
def vjp(z: tl.tuple, c: tl.tensor, dm: tl.tensor, dc: tl.tensor, CELL: tl.constexpr) -> tl.tuple:
    """Return the cotangents of `z` and `c`, given those of the results of `step`."""
    dz: tl.tuple
    if CELL == "LSTM":
        i, f, g, o, _, squashed = _lstm(z, c)
        dc += dm * (o * (1 - squashed * squashed))
        di, df, dg = dc * (g * i * (1 - i)), dc * (c * f * (1 - f)), dc * (i * (1 - g * g))
        dz, dc = (di, df, dg, dm * (squashed * o * (1 - o))), dc * f
    elif CELL == "GRU":
        r, u, n = _gru(z)
        dm += dc
        dn = dm * ((1 - u) * (1 - n * n))
        dz, dc = (dn * (z[3] * r * (1 - r)), dm * ((c - n) * u * (1 - u)), dn, dn * r), dm * u
    elif CELL == "RNN_TANH":
        m = _tanh(z[0])
        dz = (dm * (1 - m * m),)
    else:
        dz = (tl.where(z[0] > 0, dm, 0),)
    return dz, dc


@device_function
def add(first: tl.tuple, second: tl.tuple) -> tl.tuple:
    blocks: tl.tuple = ()
    for block in tl.static_range(len(first)):
        blocks += (first[block] + second[block],)
    return blocks


@device_function
def add_hidden_side(z: tl.tuple, from_h: tl.tuple, mask: tl.tensor, CELL: tl.constexpr) -> tl.tuple:
    """Add the blocks of `weight_hh h` to those of `z` that they feed, in the rows of `mask`."""
    blocks: tl.tuple = ()
    for gate in tl.static_range(len(from_h)):
        if CELL == "GRU" and gate == 2:
            blocks += (z[2], z[3] + tl.where(mask, from_h[2], 0))
        else:
            blocks += (z[gate] + tl.where(mask, from_h[gate], 0),)
    return blocks


@device_function
def hidden_side(z: tl.tuple, CELL: tl.constexpr) -> tl.tuple:
    """Return the blocks of `z` that `weight_hh` feeds."""
    if CELL == "GRU":
        z = z[0], z[1], z[3]
    return z
