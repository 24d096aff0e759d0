"""What `nn.Module` and its tools expect of a layer."""

import copy
import io
import pickle

import pytest
import torch
from torch.nn.utils import parametrizations, parametrize, prune

import backsweep as bs
from tests.oracle import CELLS, assert_matches, flatten, gradients, loop, make_layer


def sequence(device):
    return torch.randn(4, 3, 2, dtype=torch.float64, device=device)


REPARAMETRISATIONS = {
    "weight_norm": lambda layer: parametrizations.weight_norm(layer, "weight_hh_l0"),
    "hooked_weight_norm": lambda layer: torch.nn.utils.weight_norm(layer, "weight_hh_l0"),
    "orthogonal": lambda layer: parametrizations.orthogonal(layer, "weight_hh_l0"),
    "pruning": lambda layer: prune.l1_unstructured(layer, "weight_hh_l0", 0.5),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize("kind", REPARAMETRISATIONS)
def test_reparametrised_weight_is_never_stale(kind, converted, device):
    layer = make_layer("lstm", 2, 3, library=torch.nn if converted else bs.nn, device=device)
    layer, x = bs.convert(REPARAMETRISATIONS[kind](layer)), sequence(device)
    optimiser, outputs = torch.optim.SGD(layer.parameters(), 0.5), []
    for _ in range(2):
        actual = flatten(layer(x))
        totals = [sum(r.sum() for r in results) for results in (actual, loop(layer, x))]
        expected = torch.autograd.grad(totals[1], list(layer.parameters()), retain_graph=True)
        optimiser.zero_grad()
        totals[0].backward()
        assert_matches(*totals)
        assert_matches([parameter.grad for parameter in layer.parameters()], list(expected))
        outputs.append(layer.weight_hh_l0.detach().clone())
        optimiser.step()
    assert not torch.equal(*outputs)


def test_weight_dropout_draws_one_mask_a_call(device):
    layer, x = make_layer("gru", 2, 3, device=device), sequence(device)
    parametrize.register_parametrization(layer, "weight_hh_l0", torch.nn.Dropout(0.5))
    results = []
    for run in lambda: flatten(layer(x)), lambda: loop(layer, x):
        torch.manual_seed(1)
        results.append(run())
    assert_matches(*(gradients(result, layer.parameters()) for result in results))


def saved_and_loaded(layer):
    torch.save(layer, file := io.BytesIO())
    file.seek(0)
    with torch.serialization.safe_globals([type(layer)]):
        return torch.load(file, weights_only=True)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer)), saved_and_loaded]
)
@pytest.mark.parametrize("cell", CELLS)
def test_copy_is_independent(cell, duplicate, device):
    layer, x = make_layer(cell, 2, 3, num_layers=2, device=device), sequence(device)
    expected = flatten(layer(x))
    twin = duplicate(layer)
    layer.reset_parameters()
    assert_matches(flatten(twin(x)), expected, 0)


def test_pickle_names_only_public_classes():
    assert b"backsweep.nn._" not in pickle.dumps(
        [bs.nn.RNN(1, 1), bs.nn.GRU(1, 1), bs.nn.LSTM(1, 1)]
    )


@pytest.mark.parametrize("cell", CELLS)
def test_meta_device(cell, device):
    with torch.device("meta"):
        layer = make_layer(cell, 2, 3, bidirectional=True)
        x = torch.empty(4, 3, 2, dtype=torch.float64)
        results = flatten(layer(x, lengths=torch.empty(3, dtype=torch.long)))
    shapes = [tensor.shape for tensor in (*results, *gradients(results, layer.parameters()))]

    layer.to_empty(device=device).reset_parameters()
    x = sequence(device)
    expected = loop(layer, x)
    assert shapes == [tensor.shape for tensor in (*expected, *layer.parameters())]
    assert_matches(flatten(layer(x)), expected)


def test_default_device_does_not_reach_the_kernels(backend, device):
    layer, x = make_layer("lstm", 2, 3, device=device), sequence(device)
    with torch.device("meta"):
        actual = flatten(layer(x, lengths=[4, 4, 4]))
    assert_matches(actual, loop(layer, x))


def test_stacked_ensemble(device):
    layers, x = [make_layer("gru", 2, 3, device=device) for _ in range(3)], sequence(device)
    parameters, _ = torch.func.stack_module_state(layers)
    template = copy.deepcopy(layers[0]).to("meta")
    actual = torch.func.vmap(lambda p: torch.func.functional_call(template, p, x)[0])(parameters)
    assert_matches(actual, torch.stack([loop(layer, x)[0] for layer in layers]))


def test_frozen_parameters_get_no_gradient(device):
    layer, x = make_layer("projected", 2, 3, device=device), sequence(device)
    for trained in layer.parameters():
        layer.requires_grad_(False).zero_grad()
        trained.requires_grad_()
        layer(x)[0].sum().backward()
        assert_matches(trained.grad, torch.autograd.grad(loop(layer, x)[0].sum(), trained)[0])
        assert sum(parameter.grad is not None for parameter in layer.parameters()) == 1
