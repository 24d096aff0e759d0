"""The layers as a plain float64 loop, written from the equations in torch.nn's documentation.

It shares no code with the library, and autograd supplies its derivatives.
"""

import torch

import backsweep as bs

CELLS = {
    "tanh": ("RNN", {}),
    "relu": ("RNN", {"nonlinearity": "relu"}),
    "gru": ("GRU", {}),
    "lstm": ("LSTM", {}),
    "projected": ("LSTM", {"proj_size": 2}),
}


def make_layer(cell, *sizes, library=bs.nn, **options):
    name, fixed = CELLS[cell]
    return getattr(library, name)(*sizes, **{"dtype": torch.float64, **fixed, **options})


def sequence(device, *axes):
    """Return an input with two features that requires grad."""
    return torch.randn(*axes, 2, dtype=torch.float64, device=device, requires_grad=True)


def random_state(layer, *batch):
    """Return a list with `h`, and `c` for an LSTM."""
    widths = [layer.proj_size or layer.hidden_size] + [layer.hidden_size] * (layer.mode == "LSTM")
    like = next(layer.parameters())
    rows = layer.num_layers * (1 + layer.bidirectional)
    return [torch.randn(rows, *batch, width).to(like) for width in widths]


def as_hx(states):
    return None if not states else states[0] if len(states) == 1 else tuple(states)


def flatten(result):
    """Return `[output, h]` or `[output, h, c]`."""
    output, state = result
    output = output.data if isinstance(output, torch.nn.utils.rnn.PackedSequence) else output
    return [output, *(state if isinstance(state, tuple) else [state])]


def gradients(results, inputs):
    """Return the gradients of a loss that involves every result."""
    loss = sum((result.double() + 1).sin().sum() for result in results)
    return torch.autograd.grad(loss, list(inputs), materialize_grads=True)


def _step(mode, weights, x, state):
    from_x = x @ weights["weight_ih"].t() + weights.get("bias_ih", 0)
    from_h = state[0] @ weights["weight_hh"].t() + weights.get("bias_hh", 0)
    if mode == "GRU":
        (xr, xz, xn), (hr, hz, hn) = from_x.chunk(3, -1), from_h.chunk(3, -1)
        r, z = torch.sigmoid(xr + hr), torch.sigmoid(xz + hz)
        return [(1 - z) * torch.tanh(xn + r * hn) + z * state[0]]
    if mode == "LSTM":
        i, f, g, o = (from_x + from_h).chunk(4, -1)
        c = torch.sigmoid(f) * state[1] + torch.sigmoid(i) * torch.tanh(g)
        h = torch.sigmoid(o) * torch.tanh(c)
        return [h @ weights["weight_hr"].t() if "weight_hr" in weights else h, c]
    return [(torch.tanh if mode == "RNN_TANH" else torch.relu)(from_x + from_h)]


def _sweep(mode, weights, x, state, lengths, reset, reverse):
    outputs = [None] * len(x)
    for t in reversed(range(len(x))) if reverse else range(len(x)):
        entering = state
        if reset is not None:
            entering = [torch.where(reset[t].unsqueeze(-1), 0.0, s) for s in state]
        new = _step(mode, weights, x[t], entering)
        outputs[t] = new[0]
        if lengths is not None:
            live = (t < lengths).unsqueeze(-1)
            outputs[t] = torch.where(live, new[0], 0.0)
            new = [torch.where(live, n, s) for n, s in zip(new, state, strict=True)]
        state = new
    return torch.stack(outputs), state


def loop(layer, x, states=(), lengths=None, reset=None, parameters=None):
    """Return `[output, h, ...]` for a time-first batch, in float64, without dropout."""
    x, directions, finals = x.double(), 1 + layer.bidirectional, []
    if parameters is None:
        parameters = {name: getattr(layer, name) for name in layer._flat_weights_names}
    if not states:
        widths = layer.proj_size or layer.hidden_size, layer.hidden_size
        rows = layer.num_layers * directions
        states = [x.new_zeros(rows, x.shape[1], w) for w in widths[: 1 + (layer.mode == "LSTM")]]
    for depth in range(layer.num_layers):
        outputs = []
        for reverse in range(directions):
            suffix = f"_l{depth}" + "_reverse" * reverse
            weights = {
                name.removesuffix(suffix): value.double()
                for name, value in parameters.items()
                if name.endswith(suffix)
            }
            state = [s[depth * directions + reverse].double() for s in states]
            output, state = _sweep(layer.mode, weights, x, state, lengths, reset, reverse)
            outputs.append(output)
            finals.append(state)
        x = torch.cat(outputs, -1)
    return [x, *(torch.stack(states) for states in zip(*finals, strict=True))]


def assert_matches(actual, expected, tolerance=1e-10):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_dtype=False)
