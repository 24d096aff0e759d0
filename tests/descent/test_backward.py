"""Jacobian descent in one process."""

import copy
import warnings

import pytest
import torch
from torch import nn

import backsweep as bs
from backsweep.descent import Mean, UPGrad, backward
from tests.models.parts import as_matrix, descend_by_loop, grads, jacobian_by_loop, parts, per_row
from tests.oracle import CELLS, assert_matches, loop, make_layer


@pytest.fixture
def model(device):
    heads = nn.ModuleList(nn.Linear(3, 2) for _ in range(3))
    return parts(rnn=bs.nn.LSTM(2, 3), heads=heads).to(device, torch.float64)


@pytest.fixture
def x(device):
    return torch.randn(4, 4, 2, dtype=torch.float64, device=device)


def tasks(model, features):
    return [(3 * head(features)).sin().mean() for head in model.heads]


def test_known_update_is_added_to_grad(device):
    p = torch.zeros(3, device=device, requires_grad=True)
    p.grad = torch.ones_like(p)
    backward(p.new_tensor([[-4, 1, 1], [6, 1, 1]]) @ p, p, UPGrad())
    assert_matches(p.grad, p.new_tensor([1.2924, 2.9006, 2.9006]), 1e-4)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("chunk_size", [None, 1, 3])
def test_a_loss_for_each_step(cell, chunk_size, x, backend, few_programs, device):
    layer = make_layer(cell, 2, 3, device=device).eval()
    expected = descend_by_loop(per_row(loop(layer, x)[0]), layer.parameters(), UPGrad())
    weights = backward(per_row(layer(x)[0]), layer.parameters(), UPGrad(), chunk_size=chunk_size)
    assert_matches((weights, grads(layer)), expected)


@pytest.mark.parametrize("listed", ["trunk", "all"])
@pytest.mark.parametrize("join", [list, torch.stack, lambda losses: torch.stack(losses) * 1])
@pytest.mark.parametrize("chunk_size", [None, 2])
def test_each_head_gets_its_own_gradient(listed, join, chunk_size, model, x):
    losses = tasks(model, loop(model.rnn, x)[0])
    expected = descend_by_loop(losses, model.rnn.parameters(), UPGrad())
    own = torch.autograd.grad(sum(losses), list(model.heads.parameters()))
    features = model.rnn(x)[0]
    params = (model.rnn if listed == "trunk" else model).parameters()
    losses = join(tasks(model, features))
    weights = backward(losses, params, UPGrad(), features=features, chunk_size=chunk_size)
    assert_matches((weights, grads(model.rnn)), expected)
    assert_matches(grads(model.heads), own)


@pytest.mark.parametrize("kind", ["several", "nested", "bypassed", "shared and a head's"])
def test_features_that_do_not_simply_divide_the_model(kind, model, x):
    out, (h, c) = model.rnn(x)
    first, second, third = model.heads
    deeper = out.tanh()
    features, losses = {
        "several": ([out, h, c], [first(out), second(h), third(h * c)]),
        "nested": ([out, deeper], [first(out), second(deeper), third(out * deeper)]),
        "bypassed": (out, [first(out), second(h), third(out * c)]),
        "shared and a head's": (
            out,
            [first(out), second(out), third(out + model.rnn.bias_hh_l0[:3])],
        ),
    }[kind]
    losses = [(3 * loss).sin().mean() for loss in losses]
    expected = descend_by_loop(losses, model.rnn.parameters(), UPGrad())
    own = torch.autograd.grad(sum(losses), list(model.heads.parameters()), retain_graph=True)
    weights = backward(losses, model.parameters(), UPGrad(), features=features)
    assert_matches((weights, grads(model.rnn)), expected)
    assert_matches(grads(model.heads), own)


def test_parameters_that_some_losses_or_none_use(model, x):
    model.rnn.bias_ih_l0.requires_grad_(False)
    losses = [*tasks(model, model.rnn(x)[0])[:2], x.new_ones(())]
    used = [p for p in model.parameters() if p.requires_grad][:-2]
    rows = [
        torch.cat([block, torch.zeros_like(block[:1])])
        for block in jacobian_by_loop(losses[:2], used)
    ]
    idle = model.heads[2].bias, model.rnn.bias_ih_l0
    zeros = [p.new_zeros(3, *p.shape) for p in idle]
    assert_matches(bs.descent.jacobian(losses, [*used, *idle]), rows + zeros)
    weights = backward(losses, [*model.parameters(), *used], UPGrad())
    assert_matches(weights, UPGrad()(as_matrix(rows) @ as_matrix(rows).T))
    assert_matches([p.grad for p in used], [torch.tensordot(weights, r, 1) for r in rows])
    assert [p.grad for p in idle] == [None, None]


@pytest.mark.parametrize("taped", [True, False])
def test_graph_is_freed_unless_retained(taped, model, x):
    with bs.record(model) as tape:
        losses = per_row(model.heads[0](model.rnn(x)[0]), 1)
    options = {"tape": tape} if taped else {}
    backward(losses, model.parameters(), Mean(), retain_graph=True, **options)
    once = copy.deepcopy(grads(model.rnn))
    backward(losses, model.parameters(), Mean(), **options)
    for again in (
        lambda: backward(losses, model.parameters(), Mean(), **options),
        losses.sum().backward,
    ):
        with pytest.raises(RuntimeError, match=r"freed.*retain_graph=True"):
            again()
    assert_matches(grads(model.rnn), [2 * grad for grad in once])


@pytest.mark.parametrize("taped", [True, False])
def test_a_sparse_embedding_works_with_its_optimiser(taped, device):
    table = nn.Embedding(9, 2, sparse=True, device=device)
    twin = copy.deepcopy(table)
    for _ in range(2):
        words = torch.randint(9, (3, 2), device=device)
        with bs.record(table) as tape:
            losses = per_row(table(words))
        backward(
            losses, table.parameters(), Mean(), **{"tape": tape} if taped else {"chunk_size": 1}
        )
        per_row(twin(words)).mean().backward()
    for module in table, twin:
        torch.optim.SparseAdam(module.parameters()).step()
    torch.testing.assert_close(table.weight, twin.weight)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_gramian_is_in_float32_at_least(dtype, device):
    p = torch.zeros(3, dtype=dtype, device=device, requires_grad=True)
    rows = p.new_tensor([[-4, 1, 1], [6, 1, 1]]) * 1024
    with torch.autocast(device.type, dtype):
        gramian = bs.descent.gramian(rows @ p, p)
        backward(rows @ p, p, UPGrad())
    torch.testing.assert_close(gramian, rows.float() @ rows.float().T)
    torch.testing.assert_close(p.grad, p.new_tensor([0.2924, 1.9006, 1.9006]) * 1024)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_gradients_whose_squares_leave_float32(scale, device):
    p = torch.zeros(3, device=device, requires_grad=True)
    backward(p.new_tensor([[-4, 1, 1], [6, 1, 1]]) * scale @ p, p, UPGrad())
    assert_matches(p.grad / scale, p.new_tensor([0.2924, 1.9006, 1.9006]), 1e-4)


@pytest.mark.parametrize("obstacle", ["torch.nn", "compiled", "vmap raised"])
def test_a_graph_that_cannot_be_batched_says_so_once(obstacle, model, x):
    class Peeking(torch.autograd.Function):
        forward = staticmethod(lambda ctx, y: y.clone())
        backward = staticmethod(lambda ctx, g: g if g.abs().sum().item() else g * 0)

    model, x = model.float(), x.float()
    expected = descend_by_loop(
        tasks(model, loop(model.rnn, x)[0].float()), model.parameters(), UPGrad()
    )
    trunk = {
        "torch.nn": lambda: bs.revert(model).rnn(x)[0],
        "compiled": torch.compile(lambda: model.rnn(x)[0].exp().log(), backend="aot_eager"),
        "vmap raised": lambda: Peeking.apply(model.rnn(x)[0]),
    }[obstacle]
    with warnings.catch_warnings(record=True) as said:
        warnings.filterwarnings("always", "backsweep")
        for chunk_size, count in (1, 0), (None, 1), (None, 1):
            model.zero_grad()
            losses = tasks(model, trunk())
            weights = backward(losses, model.parameters(), UPGrad(), chunk_size=chunk_size)
            assert_matches((weights, grads(model)), expected, 1e-5)
            assert len(said) == count
    assert obstacle in str(said[0].message)


@pytest.mark.parametrize("mode", ["tape", "tasks", "features"])
def test_grad_scaler(mode, model, x, device):
    model, x = model.float(), x.float()

    def step(scaler, autocast=True):
        twin = copy.deepcopy(model)
        optimiser = torch.optim.SGD(twin.parameters(), lr=1)
        with bs.record(twin) as tape, torch.autocast(device.type, torch.float16, autocast):
            features = twin.rnn(x)[0]
            losses = tasks(twin, features)
            losses = per_row(twin.heads[0](features).float(), 1) if mode == "tape" else losses
        options = {"tape": {"tape": tape}, "features": {"features": features}}.get(mode, {})
        backward(scaler.scale(losses), twin.parameters(), UPGrad(), **options)
        scaler.step(optimiser)
        scaler.update()
        return twin.state_dict()

    expected = step(torch.amp.GradScaler(device.type, enabled=False), autocast=False)
    assert_matches(step(torch.amp.GradScaler(device.type, init_scale=256)), expected, 1e-2)
    for scale in 2.0**30, 2.0**127:  # The gradients overflow, then the losses too.
        scaler = torch.amp.GradScaler(device.type, init_scale=scale)
        assert_matches(step(scaler), model.state_dict(), 0)
        assert scaler.get_scale() == scale / 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda m, losses: {"losses": sum(losses)}, "scalar"),
        (lambda m, losses: {"losses": [losses[0], losses[1] / 0]}, r"losses\[1\] is -?inf"),
        (lambda m, losses: {"losses": []}, "empty"),
        (lambda m, losses: {"params": m}, r"model\.parameters\(\)"),
        (lambda m, losses: {"params": m.named_parameters()}, "holds a tuple"),
        (lambda m, losses: {"params": iter(())}, "used up"),
        (lambda m, losses: {"params": nn.Linear(1, 1).parameters()}, "none of params"),
        (lambda m, losses: {"params": losses}, "computed from others"),
        (lambda m, losses: {"weighting": UPGrad}, r"UPGrad\(\)"),
        (lambda m, losses: {"weighting": "mean"}, "must be a function"),
        (lambda m, losses: {"weighting": UPGrad([1, 1])}, "2 entries"),
        (lambda m, losses: {"weighting": lambda g: g}, r"shape \[3, 3\]"),
        (lambda m, losses: {"weighting": lambda g: g[0, :2]}, r"shape \[2\]"),
        (lambda m, losses: {"weighting": lambda g: g[0] / 0}, "not finite"),
        (lambda m, losses: {"weighting": lambda g: [1, 1, 1]}, "real tensor"),
        (lambda m, losses: {"chunk_size": 0.5}, "chunk_size"),
        (lambda m, losses: {"shard_size": -1}, "shard_size"),
        (lambda m, losses: {"tape": bs.record(m)}, "as tape"),
        (lambda m, losses: {"tape": bs.record(m).__enter__()}, "outside the recording"),
        (lambda m, losses: {"features": losses[0].detach()}, "does not require grad"),
        (lambda m, losses: {"features": m.rnn.bias_hh_l0 * 2}, "not computed from features"),
        (lambda m, losses: {"features": (losses[0], (losses[1],))}, "list of tensors"),
    ],
)
def test_bad_input_leaves_grad_and_graph(arguments, message, model, x):
    losses = tasks(model, model.rnn(x)[0])
    sum(losses).backward(retain_graph=True)
    before = copy.deepcopy(grads(model))
    call = {"losses": losses, "params": model.parameters(), "weighting": UPGrad()}
    with pytest.raises((ValueError, TypeError), match=message):
        backward(**call | arguments(model, losses))
    assert_matches(grads(model), before, 0)
    sum(losses).backward()


@pytest.mark.parametrize("function", [bs.descent.jacobian, bs.descent.gramian])
def test_parameters_of_another_model(function, model, x):
    with pytest.raises(ValueError, match="none of params"):
        function(tasks(model, model.rnn(x)[0]), torch.nn.Linear(2, 2).parameters())
