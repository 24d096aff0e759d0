"""Classes on axis 1 or last, against loops that are told where they are."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from backsweep.continual import AGEM, EWC, MAS, accuracy, fisher, mas
from backsweep.continual._evaluation import _class_axis
from tests.continual.models import fisher_by_loop, mean_by_loop
from tests.oracle import assert_matches


class Positions(nn.Linear):
    """Features last, to three classes on `axis`."""

    def __init__(self, axis, device):
        super().__init__(2, 3, device=device, dtype=torch.float64)
        self.axis = axis

    def forward(self, x):
        return super().forward(x).movedim(-1, self.axis)


def labelled(*shape, device):
    labels = torch.randint(3, shape, device=device)
    labels[0, -1] = -100
    return torch.randn(*shape, 2, device=device).double(), labels


def samples_of(model, loader):
    """Return the live outputs [P, C] of each sample, and their labels."""
    rows = [
        (F.linear(x, model.weight, model.bias), y) for b in loader for x, y in zip(*b, strict=True)
    ]
    return [output[y >= 0] for output, y in rows], [y[y >= 0] for _, y in rows]


def test_convolution_with_a_closed_form(device):
    model = nn.Conv2d(1, 3, 1, device=device)
    nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
    images, labels = torch.randn(2, 1, 4, 4), torch.randint(3, (2, 4, 4))
    for target in labels, labels.byte(), F.one_hot(labels, 3).movedim(-1, 1):
        found = fisher(model, [(images, target)], "exact")["bias"]
        assert found.tolist() == pytest.approx([16 * 2 / 9] * 3)


@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize(
    "shapes",
    [[(2, 2)], [(2, 2, 2)], [(3, 3), (2, 3), (1, 2)], [(2, 2), (3, 3)], [(2, 3), (2,), (2, 1)]],
    ids=str,
)
def test_any_batch_shows_the_axis(shapes, axis, device):
    model, loader = Positions(axis, device), [labelled(*s, device=device) for s in shapes if s[1:]]
    if (2,) in shapes:
        loader.insert(1, (torch.randn(2, 2).to(model.weight), torch.tensor([0, 2], device=device)))
    outputs, labels = samples_of(model, loader)
    assert_matches(fisher(model, iter(loader), "exact"), fisher_by_loop(model, outputs))
    expected = fisher_by_loop(model, outputs, targets=labels)
    assert_matches(fisher(model, iter(loader), "empirical"), expected)
    squares = ((output.square().sum(), 1) for output in outputs)
    assert_matches(mas(model, iter(loader)), mean_by_loop(model, squares, len(outputs), 1))
    is_right = torch.cat(outputs).argmax(1) == torch.cat(labels)
    assert accuracy(model, iter(loader)) == pytest.approx(is_right.double().mean().item())


@pytest.mark.parametrize("cap", [None, 1, 3])
def test_batches_that_wait_keep_their_order_and_their_values(cap, device):
    model, data = Positions(1, device), [labelled(2, n, device=device) for n in (3, 3, 4)]

    def reusing():
        buffer = data[0][0].clone()
        yield from ({"x": buffer.copy_(x) if x.shape[1] == 3 else x, "y": y} for x, y in data)

    def run(loader, **options):
        generator = torch.Generator().manual_seed(0)
        return fisher(model, loader, "sampled", max_samples=cap, generator=generator, **options)

    found = run(reusing(), forward=lambda model, batch: (model(batch.pop("x")), batch["y"]))
    assert_matches(found, run(data, class_dim=1), 0)


@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize("steps", [3, 4])
def test_probabilities_show_the_axis(steps, axis, device):
    model, x = Positions(axis, device), labelled(2, steps, device=device)[0]
    soft = torch.randn(2, steps, 3).to(x).softmax(-1).movedim(-1, axis)
    losses = F.cross_entropy(model(x).movedim(axis, 1), soft.movedim(axis, 1), reduction="none")
    expected = mean_by_loop(model, ((row.sum(), 1) for row in losses), 2)
    assert_matches(fisher(model, [(x, soft)], "empirical"), expected)
    assert_matches(fisher(model, [(x, soft.bfloat16())], "empirical"), expected, 0.05)

    mask = torch.arange(steps, device=device) < torch.tensor([[steps], [1]], device=device)
    loader = [(x, soft * mask.unsqueeze(axis), mask)]
    expected = mean_by_loop(model, ((row.sum(), 1) for row in losses * mask), 2)
    found = fisher(model, loader, "empirical", forward=lambda m, b: (m(b[0]), *b[1:]))
    assert_matches(found, expected)


@pytest.mark.parametrize("value", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("shape", [(2,), (2, 4)])
@pytest.mark.parametrize("read", [fisher, accuracy, lambda m, data: AGEM(m).consolidate(data)])
def test_targets_that_are_not_probabilities(read, shape, value, device):
    loader = [(torch.randn(*shape, 2).double(), torch.full((*shape, 3), value))]
    with pytest.raises(ValueError, match="probabilities sum to 1"):
        read(Positions(-1, device), loader)


@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize("target", ["labels", "uniform", "none"])
def test_an_open_layout_needs_class_dim(target, axis, device):
    model, (x, y) = Positions(axis, device), labelled(2, 3, device=device)
    batch = {"labels": (x, y.clamp(min=0)), "uniform": (x, torch.ones(2, 3, 3) / 3), "none": x}
    loader, ewc = [batch[target]] * 2, EWC(model)
    with pytest.raises(ValueError, match=r"\[2, 3, 3\].*class_dim=-1.*class_dim=1"):
        ewc.consolidate(iter(loader))
    assert ewc.tasks == 0
    ewc.consolidate(loader, class_dim=axis)
    assert_matches(ewc.importance, fisher_by_loop(model, model(x).movedim(axis, -1)))


def test_an_endless_loader_is_refused(device, monkeypatch):
    monkeypatch.setattr(_class_axis, "MOST_WAITING", 5)
    loader = iter(lambda: labelled(2, 3, device=device), None)
    with pytest.raises(ValueError, match=r"first 5 batches.*class_dim="):
        fisher(Positions(1, device), loader, max_samples=2)


def test_lengths_that_change_show_that_classes_are_last(device):
    model, loader = Positions(-1, device), [labelled(2, n, device=device)[0] for n in (3, 2)]
    outputs = [row for x in loader for row in model(x)]
    assert_matches(fisher(model, loader), fisher_by_loop(model, outputs))


def test_mas_needs_the_axis_only_for_padding(device):
    model, (x, y) = Positions(1, device), labelled(2, 3, device=device)
    assert_matches(mas(model, [(x, y.clamp(min=0))]), mas(model, [x]))
    with pytest.raises(ValueError, match="class_dim="):
        mas(model, [(x, y)])
    squares = ((output.square().sum(), 1) for output in samples_of(model, [(x, y)])[0])
    expected, method = mean_by_loop(model, squares, 2, 1), MAS(model, class_dim=1)
    method.consolidate([(x, y)])
    assert_matches(method.importance, expected)
    found = mas(model, [x], class_dim=1, forward=lambda m, x: (m(x), None, y >= 0))
    assert_matches(found, expected)


@pytest.mark.parametrize(("axis", "batch_dim"), [(2, 0), (0, 1), (1, 2), (2, 1)])
def test_any_axes_that_are_named(axis, batch_dim, device):
    model, (x, y) = Positions(axis, device), labelled(2, 2, 1, device=device)
    place = batch_dim - (axis < batch_dim)
    loader = [(x.movedim(0, place), y.movedim(0, place))]
    outputs, labels = samples_of(model, [(x, y)])
    found = fisher(model, loader, "empirical", class_dim=axis, batch_dim=batch_dim)
    assert_matches(found, fisher_by_loop(model, outputs, targets=labels))


@pytest.mark.parametrize("class_dim", [0, 3, -3, -4, 1.0, True])
@pytest.mark.parametrize("read", [fisher, mas, accuracy])
def test_a_class_dim_that_is_no_axis(read, class_dim, device):
    with pytest.raises(ValueError, match="class_dim"):
        read(Positions(1, device), [labelled(2, 4, device=device)], class_dim=class_dim)


def test_agem_remembers_the_axis_that_its_loader_showed(device):
    model, loader = Positions(1, device), [labelled(2, n, device=device) for n in (3, 4)]
    first, agem = AGEM(model), AGEM(model)
    with pytest.raises(ValueError, match="class_dim="):
        first.consolidate(loader[:1])
    assert len(first) == 0
    first.consolidate(iter(loader))
    agem.load_state_dict(first.state_dict())
    sum(-F.cross_entropy(model(x), y, reduction="sum") for x, y in loader).backward()
    assert agem.project()
    assert model.weight.grad.abs().max() < 1e-12


def test_accuracy_of_one_logit_on_axis_one():
    logits, labels = torch.tensor([[[[1.0, -1], [2, 3]]]]), torch.tensor([[[1, 0], [0, 1]]])
    assert accuracy(nn.Identity(), [(logits, labels)]) == 3 / 4
    assert accuracy(nn.Identity(), [(logits, labels[None].float())], class_dim=1) == 3 / 4
