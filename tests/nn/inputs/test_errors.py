"""Bad input is named before any kernel runs."""

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import backsweep as bs


def packed(x, lengths=(2, 4)):
    return pack_padded_sequence(x, list(lengths), enforce_sorted=False)


def flags(x):
    return x[..., 0] > 0


# Each is given an LSTM(5, 3), an input [4, 2, 5] and a state [1, 2, 3].
CALLS = {
    "input has 4 features": lambda f, x, h: f(x[..., :4]),
    "input has 3 features": lambda f, x, h: f(packed(x[..., :3])),
    r"shape \[5\], but must have 3 dimensions": lambda f, x, h: f(x[0, 0]),
    r"shape \[1, 4, 2, 5\], but must have 3": lambda f, x, h: f(x[None]),
    "input must be a tensor, but it is of type list": lambda f, x, h: f(x.tolist()),
    "input must be a dense tensor": lambda f, x, h: f(x.to_sparse()),
    "input has dtype torch.float64": lambda f, x, h: f(x.double()),
    "input has dtype torch.int64": lambda f, x, h: f(x.long()),
    "input is on meta": lambda f, x, h: f(x.to("meta")),
    "may be at most 2147483647": lambda f, x, h: f(x[:1, :1].expand(2**20, 2**20, 5)),
    "An LSTM has two states": lambda f, x, h: f(x, h),
    "c_0 in hx must be a tensor": lambda f, x, h: f(x, (h, None)),
    r"h_0 in hx has shape \[2, 1, 3\]": lambda f, x, h: f(x, (h.transpose(0, 1), h)),
    r"c_0 in hx has shape \[1, 2, 2\]": lambda f, x, h: f(x, (h, h[..., :2])),
    r"need \[1, 1, 3\]": lambda f, x, h: f(x[:, :1], (h, h)),
    r"need \[1, 3\]": lambda f, x, h: f(x[:, 0], (h[:, :1], h[:, :1])),
    r"has shape \[1, 4, 3\]": lambda f, x, h: f(packed(x), (h.repeat(1, 2, 1),) * 2),
    "c_0 in hx has dtype torch.float64": lambda f, x, h: f(x, (h, h.double())),
    "h_0 in hx is on meta": lambda f, x, h: f(x, (h.to("meta"), h)),
    "lengths holds 6, but the input has 4 steps": lambda f, x, h: f(x, lengths=[6, 2]),
    "lengths is on meta": lambda f, x, h: f(x, lengths=torch.tensor([1, 2], device="meta")),
    "lengths holds -1": lambda f, x, h: f(x, lengths=[-1, 2]),
    "lengths holds 5": lambda f, x, h: torch.vmap(lambda s, n: f(s, lengths=n), (1, 0))(
        x, torch.tensor([1, 5])
    ),
    r"lengths has shape \[3\]": lambda f, x, h: f(x, lengths=[1, 2, 3]),
    r"lengths has shape \[\]": lambda f, x, h: f(x, lengths=2),
    "lengths has dtype torch.float32": lambda f, x, h: f(x, lengths=[1.5, 2]),
    "lengths has dtype torch.bool": lambda f, x, h: f(x, lengths=flags(x)),
    "lengths must be a tensor or a list": lambda f, x, h: f(x, lengths="42"),
    "has its own lengths": lambda f, x, h: f(packed(x), lengths=[2, 4]),
    "reset has dtype torch.float32": lambda f, x, h: f(x, reset=x[..., 0]),
    r"reset has shape \[2, 4\]": lambda f, x, h: f(x, reset=flags(x).t()),
    "reset is packed differently": lambda f, x, h: f(packed(x), reset=packed(flags(x), (4, 2))),
    "do not describe its 4 rows": lambda f, x, h: f(PackedSequence(x[:, 0], torch.tensor([3, 3]))),
    "batch_sizes of this": lambda f, x, h: f(PackedSequence(x[:, 0], torch.tensor([1, 3]))),
    r"weight_hh_l0 has shape \[2, 3\]": lambda f, x, h: torch.func.functional_call(
        f, {"weight_hh_l0": h[0]}, x
    ),
    "bias_ih_l0 has dtype torch.float64": lambda f, x, h: torch.func.functional_call(
        f, {"bias_ih_l0": f.bias_ih_l0.double()}, x
    ),
}


@pytest.mark.parametrize("message", CALLS)
def test_bad_call(message, backend, device):
    layer = bs.nn.LSTM(5, 3, device=device)
    x, h = torch.randn(4, 2, 5, device=device), torch.randn(1, 2, 3, device=device)
    before = layer(x)
    with pytest.raises((TypeError, ValueError), match=message):
        CALLS[message](layer, x, h)
    torch.testing.assert_close(layer(x), before, rtol=0, atol=0)


# Each is given a layer or a cell of 5 inputs and 3 units, and an input and a state that fit it.
TORCH_REFUSES = {
    "features": lambda x, h: (x[..., :4], h),
    "rank": lambda x, h: (x[None], h),
    "dtype": lambda x, h: (x.double(), h),
    "short batch": lambda x, h: (x[..., :2, :], h),
    "state width": lambda x, h: (x, h[..., :2]),
    "state rank": lambda x, h: (x, h[None]),
    "state of a batch": lambda x, h: (x[..., 0, :], h),
}


@pytest.mark.parametrize("fault", TORCH_REFUSES)
@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM", "RNNCell", "GRUCell", "LSTMCell"])
def test_error_is_caught_and_read_as_torchs(name, fault, device):
    module = getattr(torch.nn, name)(5, 3, device=device)
    x, h = torch.randn(6, 4, 5, device=device), torch.randn(1, 4, 3, device=device)
    x, h = TORCH_REFUSES[fault](*((x[0], h[0]) if "Cell" in name else (x, h)))
    hx = (h, h) if "LSTM" in name else h
    with pytest.raises((RuntimeError, ValueError)) as theirs:
        module(x, hx)
    with pytest.raises(RuntimeError) as ours:
        bs.convert(module)(x, hx)
    assert isinstance(ours.value, ValueError)
    assert str(theirs.value) in str(ours.value)


def test_one_state_for_an_lstm_is_a_runtime_error_too():
    with pytest.raises(RuntimeError, match=r"(?s)two states.*should also be 3-D") as raised:
        bs.nn.LSTM(5, 3, 2)(torch.randn(6, 4, 5), torch.randn(2, 4, 3))
    assert isinstance(raised.value, TypeError)


def test_tangent_of_another_dtype(backend, device):
    layer, x = bs.nn.GRU(5, 3, device=device), torch.randn(4, 2, 5, device=device)
    h = torch.randn(1, 2, 3, device=device)
    with pytest.raises(ValueError, match=r"torch\.float64 tangent"):
        torch.func.jvp(lambda h: layer(x, h), (h,), (h.double(),))


@pytest.mark.parametrize("transform", ["functionalize", "grad of checkpoint", "vmap of packing"])
def test_unsupported_transform_raises(transform, device):
    layer, x = bs.nn.GRU(5, 3, device=device), torch.randn(3, 5, device=device)

    def loss(x):
        return layer(x)[1].sum()

    def packed_loss(batch_sizes):
        order = torch.arange(2, device=device)
        return loss(PackedSequence(x, batch_sizes, order, order))

    function, argument, message = {
        "functionalize": (torch.func.functionalize(loss), x, "Functionalize rule"),
        "grad of checkpoint": (
            torch.func.grad(lambda x: checkpoint(loss, x, use_reentrant=False)),
            x,
            "saved tensor hooks",
        ),
        "vmap of packing": (torch.vmap(packed_loss), torch.tensor([[2, 1]] * 2), "under vmap"),
    }[transform]
    with pytest.raises((RuntimeError, ValueError), match=message):
        function(argument)


def test_reset_of_a_bidirectional_layer():
    x = torch.randn(4, 2, 5)
    with pytest.raises(ValueError, match="bidirectional=True"):
        bs.nn.GRU(5, 3, bidirectional=True)(x, reset=flags(x))


def test_complex_layer():
    with pytest.raises(ValueError, match=r"layer has dtype torch\.complex64"):
        bs.nn.RNN(5, 3, dtype=torch.cfloat)(torch.randn(4, 2, 5, dtype=torch.cfloat))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("GRU", {"hidden_size": 0}, "hidden_size must be greater than zero"),
        ("GRU", {"input_size": 2.0}, "input_size should be of type int"),
        ("GRU", {"num_layers": 0}, "num_layers must be greater than zero"),
        ("GRU", {"dropout": 1.5}, "dropout should be a number in range"),
        ("GRU", {"dropout": True}, "dropout should be a number in range"),
        ("GRU", {"bias": "no"}, "bias should be of type bool"),
        ("LSTM", {"proj_size": 3}, "smaller than hidden_size"),
        ("RNN", {"nonlinearity": "gelu"}, "'tanh' or 'relu'"),
    ],
)
def test_bad_constructor(name, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(bs.nn, name)(**{"input_size": 2, "hidden_size": 3, **options})


def test_dropout_on_one_layer_warns():
    with pytest.warns(UserWarning, match="expects num_layers greater than 1"):
        bs.nn.GRU(2, 3, dropout=0.5)
