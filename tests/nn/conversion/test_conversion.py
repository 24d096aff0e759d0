import copy
import functools
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.nn.utils.rnn import pack_padded_sequence

import backsweep as bs
from tests.oracle import CELLS, assert_matches, flatten, loop, make_layer


def sequence(device):
    return torch.randn(4, 3, 2, dtype=torch.float64, device=device)


def torch_layer(device, cell="lstm", **options):
    return make_layer(cell, 2, 3, library=nn, device=device, **options)


@pytest.mark.parametrize("cell", CELLS)
def test_round_trip(cell, device):
    layer = torch_layer(device, cell, num_layers=2, bidirectional=True, dropout=0.5).eval()
    model, x = nn.Sequential(nn.ModuleDict({"rnn": layer})), sequence(device)
    parameters, expected = list(model.named_parameters()), loop(layer, x)
    for swap, library in (bs.convert, bs.nn), (bs.convert, bs.nn), (bs.revert, nn):
        assert swap(model) is model
        assert type(model[0].rnn) is getattr(library, CELLS[cell][0])
        assert [(n, id(p)) for n, p in model.named_parameters()] == [
            (n, id(p)) for n, p in parameters
        ]
        assert_matches(flatten(model[0].rnn(x)), expected)
        assert_matches(flatten(copy.deepcopy(model)[0].rnn(x)), expected)


def test_layer_built_here_reverts(device):
    layer, x = make_layer("projected", 2, 3, device=device), sequence(device)
    reverted = bs.revert(layer)
    assert type(reverted) is nn.LSTM
    assert_matches(flatten(reverted(x)), loop(layer, x))


def test_optimiser_goes_on_working(device):
    x, finals = sequence(device), []
    for swap in bs.convert, lambda layer: layer:
        torch.manual_seed(1)
        layer = torch_layer(device)
        optimiser = torch.optim.Adam(layer.parameters(), 0.1)
        for step in range(4):
            layer = swap(layer) if step == 2 else layer
            optimiser.zero_grad()
            layer(x)[0].square().sum().backward()
            optimiser.step()
        finals.append(layer.state_dict())
    assert_matches(*finals)


def test_shared_layer_stays_shared(device):
    layer = torch_layer(device)
    model = bs.convert(nn.ModuleList([layer, nn.Sequential(layer), layer]))
    assert type(model[0]) is bs.nn.LSTM
    assert model[0] is model[1][0] is model[2]


def test_hooks_move_and_their_handles_still_remove_them(device):
    layer, calls = torch_layer(device), []

    def note(kind):
        return lambda module, *_: calls.append((kind, type(module)))

    handles = [
        layer.register_forward_pre_hook(note("before")),
        layer.register_forward_hook(note("after")),
        layer.register_load_state_dict_pre_hook(note("load")),
    ]
    layer = bs.convert(layer)
    for _ in range(2):
        layer(sequence(device))
        layer.load_state_dict(layer.state_dict())
        for handle in handles:
            handle.remove()
    assert calls == [(kind, bs.nn.LSTM) for kind in ("before", "after", "load")]


def test_parametrisation_survives_both_ways_and_can_be_removed(device):
    layer, x = parametrizations.weight_norm(torch_layer(device), "weight_hh_l0"), sequence(device)
    expected = loop(layer, x)
    for swap in bs.convert, bs.revert, bs.convert:
        layer = swap(layer)
        assert_matches(flatten(layer(x)), expected)
    assert_matches(flatten(copy.deepcopy(layer)(x)), expected)
    parametrize.remove_parametrizations(layer, "weight_hh_l0")
    assert type(layer) is bs.nn.LSTM
    assert_matches(flatten(layer(x)), expected)


class AsksForTheType(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn = rnn

    def forward(self, x):
        state = self.rnn(x)[1]
        return (state[0] if isinstance(self.rnn, nn.LSTM) else state)[-1]


@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM", "RNNCell", "GRUCell", "LSTMCell"])
def test_each_class_derives_from_torchs_and_keeps_its_identity(name):
    module = getattr(nn, name)(2, 3)
    assert bs.convert(module) is module
    assert type(module) is getattr(bs.nn, name)
    assert isinstance(module, getattr(nn, name))
    assert type(bs.revert(module)) is type(module) is getattr(nn, name)


def test_code_that_asks_for_the_type_compiles_whole(device):
    model, x = AsksForTheType(torch_layer(device)), sequence(device)
    expected = loop(model.rnn, x)[1][-1]
    assert_matches(bs.convert(model)(x), expected)
    assert_matches(torch.compile(model, fullgraph=True, backend="aot_eager")(x), expected)
    # Torch's own are still kept from the compiler, which would crash on them.
    with pytest.raises(RuntimeError, match="RNN, GRU, or LSTM"):
        torch.compile(bs.revert(model), fullgraph=True, backend="aot_eager")(x)


@pytest.mark.cpu_only
@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("packs", [False, True])
def test_dropout_draws_the_same_masks(cell, packs, device):
    layer, x = (
        torch_layer(device, cell, num_layers=3, dropout=0.5, bidirectional=True),
        sequence(device),
    )
    x, results = pack_padded_sequence(x, [4, 2, 1]) if packs else x, []
    for swap in bs.revert, bs.convert:
        torch.manual_seed(1)
        results.append(flatten(swap(layer)(x)))
    assert_matches(*results)


@pytest.mark.parametrize("layout", ["time first", "batch first", "packed"])
@pytest.mark.parametrize("cell", CELLS)
def test_results_can_be_detached_in_place(cell, layout, backend, device):
    layer, x = (
        bs.convert(torch_layer(device, cell, batch_first=layout == "batch first")),
        sequence(device),
    )
    for result in flatten(layer(pack_padded_sequence(x, [4, 2, 1]) if layout == "packed" else x)):
        assert result.requires_grad
        assert not result.detach_().requires_grad


def test_what_other_code_reads_of_a_layer(device):
    layer, x = torch_layer(device, num_layers=2), sequence(device)
    before, (_, state) = list(layer._flat_weights), layer(x)
    assert list(map(id, bs.convert(layer)._flat_weights)) == list(map(id, before))
    order = torch.tensor([2, 0, 1], device=device)
    assert_matches(layer.permute_hidden(state, order), tuple(part[:, order] for part in state))
    assert_matches(flatten(nn.LSTM.forward(layer, x)), loop(layer, x))


@pytest.mark.parametrize("assigns", ["the list", "an entry"])
@pytest.mark.parametrize("converts", ["before", "after"])
def test_assigned_flat_weights_are_used_until_a_weight_is_replaced(assigns, converts, device):
    layer, x = torch_layer(device, "gru"), sequence(device)
    twin, layer = copy.deepcopy(layer), bs.convert(layer) if converts == "before" else layer
    twin.weight_hh_l0.detach().mul_(2)
    if assigns == "the list":
        layer._flat_weights = [2 * w if i == 1 else w for i, w in enumerate(layer._flat_weights)]
    else:
        layer._flat_weights[1] = 2 * layer.weight_hh_l0
    for swap in bs.convert, bs.revert, bs.convert:
        assert_matches(flatten(swap(layer)(x)), loop(twin, x))
    assert_matches(bs.nn.Stateful(layer).step(x[0]), loop(twin, x)[0][0])
    layer.bias_hh_l0 = nn.Parameter(layer.bias_hh_l0 + 1)
    assert_matches(flatten(layer(x)), loop(layer, x))


def test_a_weight_that_is_dropped_for_now_comes_back(device):
    layer, x = torch_layer(device, "gru"), sequence(device)
    raw = layer._parameters.pop("weight_hh_l0")
    bs.revert(bs.convert(layer))._parameters["weight_hh_l0"] = 2 * raw
    assert_matches(flatten(layer(x)), loop(layer, x))


class Scaled(nn.GRU):
    _directions = _run = 2  # A user's names must not meet ours.

    def forward(self, x):
        return self._run * super().forward(x)[0]


class ThroughAHelper(Scaled):
    @torch.enable_grad()
    def outputs(self, x):
        return (lambda: super(ThroughAHelper, self).forward(x))()

    def forward(self, x):
        return self.outputs(x)


class Doubling(nn.Module):
    def forward(self, x):
        return 2 * super().forward(x)[0]


class WithAMixin(Doubling, nn.GRU):
    pass


class NamesItsParent(nn.GRU):
    def forward(self, x):
        return 2 * nn.GRU.forward(self, x)[0]


@pytest.mark.parametrize("own", [Scaled, ThroughAHelper, WithAMixin, NamesItsParent])
def test_subclass_that_calls_its_parent_is_converted(own, device):
    layer, x = own(2, 3, dtype=torch.float64, device=device), sequence(device)
    expected = 2 * loop(layer, x)[0]
    bs.convert(bs.convert(layer))
    for each in layer, copy.deepcopy(layer), pickle.loads(stored := pickle.dumps(layer)):
        assert isinstance(each, own)
        assert isinstance(each, bs.nn.GRU)
        assert_matches(torch.vmap(each, 1, 1)(x), expected)
    assert b"backsweep.nn._" not in stored
    assert type(bs.revert(layer)) is own
    assert_matches(layer(x), expected)


def test_subclass_that_names_its_parent_takes_packed_input(device):
    class Own(nn.LSTM):
        def forward(self, x, hx):
            return nn.LSTM.forward(self, x, hx)

    layer, x = Own(2, 3, 2, bidirectional=True).to(device, torch.float64), sequence(device)
    hx = tuple(torch.randn(2, 4, 3, 3).to(x))
    packed = pack_padded_sequence(x, [2, 4, 1], enforce_sorted=False)
    expected = flatten(layer(packed, hx))
    with bs.record(bs.convert(layer)) as tape:  # It would warn of torch's own kernel.
        actual = flatten(layer(packed, hx))
    assert_matches(actual, expected)
    total = torch.autograd.grad(expected[1].sum(), layer.bias_hh_l0)
    assert_matches(tape.gradients(actual[1].sum((0, 2)))["bias_hh_l0"].sum(0), total[0])


def test_parametrised_subclass_compiles_whole(device):
    layer, x = Scaled(2, 3, dtype=torch.float64, device=device), sequence(device)
    expected = 2 * loop(parametrizations.weight_norm(layer, "weight_hh_l0"), x)[0]
    compiled = torch.compile(bs.convert(layer), fullgraph=True, backend="aot_eager")
    assert_matches(compiled(x), expected)
    parametrize.remove_parametrizations(layer, "weight_hh_l0")
    assert type(bs.revert(layer)) is Scaled


class OwnSizes(nn.GRU):
    def __init__(self):
        super().__init__(2, 3)

    def extra_repr(self):
        return type(self).__name__ + self.__class__.__name__

    def reset_parameters(self):
        for parameter in self.parameters():
            nn.init.ones_(parameter)


def test_subclass_without_a_forward_keeps_its_methods():
    layer = bs.convert(OwnSizes())
    layer.reset_parameters()
    assert isinstance(layer, OwnSizes)
    assert isinstance(layer, bs.nn.GRU)
    assert layer.weight_hh_l0.eq(1).all()


class OwnEquations(nn.GRU):
    def forward(self, x):
        return x @ self.weight_ih_l0.t()


class OwnOrder(nn.GRU):
    def permute_hidden(self, hx, permutation):
        return hx.flip(0)


class UsesItsClass(nn.GRU):
    def forward(self, x):
        return super(self.__class__, self).forward(x)


class Registers(nn.GRU):
    def __init_subclass__(cls, name):
        cls.name = name


def with_forward_assigned(*sizes):
    layer = nn.GRU(*sizes)
    layer.forward = functools.partial(layer.forward, hx=None)
    return layer


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (OwnEquations, r"does not call super\(\).forward"),
        (UsesItsClass, "would notice"),
        (Registers, "would notice"),
        (OwnOrder, "has its own permute_hidden"),
        (with_forward_assigned, "a forward was assigned"),
        (functools.partial(nn.GRU, dtype=torch.cfloat), "no GRU of dtype torch.complex64"),
    ],
)
def test_what_would_change_is_left_alone(build, reason):
    model = nn.ModuleDict({"plain": nn.GRU(2, 3), "own": build(2, 3)})
    before = type(model.own)
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning):
        bs.convert(model)
    assert type(model.plain) is nn.GRU
    with pytest.warns(UserWarning, match=f"own was left as it is: .*{reason}"):
        bs.convert(model)
    assert (type(model.own), type(model.plain)) == (before, bs.nn.GRU)


def test_only_modules_are_converted():
    with pytest.raises(TypeError, match="Module, but it is a list"):
        bs.convert([nn.GRU(2, 3)])
