"""LwF, against torch's divergences between a model and a deep copy, on a float64 loop."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.distributions import Bernoulli, Categorical, kl_divergence
from torch.nn.utils.rnn import pack_padded_sequence

import backsweep as bs
from backsweep.continual import LwF
from tests.continual.models import Tagger, drift, gradients, grown, huber, mse
from tests.oracle import assert_matches, loop


def divergence(new, old, temperature=2.0, family=Categorical):
    old, new = (family(logits=logits / temperature) for logits in (old.detach(), new))
    return temperature**2 * kl_divergence(old, new).mean()


DISTANCES = {
    "categorical": lambda new, old: divergence(new, old, 3.0),
    "bernoulli": lambda new, old: divergence(new, old, 3.0, Bernoulli),
    "gaussian": mse,
    "function": lambda output, target: huber(output, target).mean(),
}


def likelihood_of(name):
    return huber if name == "function" else name


def consolidated(model, *arguments, **options):
    """Return the method and a copy of the teacher, after which the model has moved on."""
    lwf, teacher = LwF(model, *arguments, **options), copy.deepcopy(model)
    lwf.consolidate()
    drift(model)
    return lwf, teacher.eval().requires_grad_(False)


@pytest.mark.parametrize("grows", [False, True])
@pytest.mark.parametrize("name", DISTANCES)
def test_the_penalty_over_the_outputs_that_the_teacher_has(name, grows, device):
    model = Tagger().to(device, torch.float64).eval()
    lwf, teacher = consolidated(model, 0.3, 3.0, likelihood=likelihood_of(name))
    if grows:
        model.head = grown(model.head, 3, 5)
    for steps in 4, 3, 1:  # The first shows the class axis, which the second does not.
        words, labels = torch.randint(7, (2, steps), device=device), torch.randint(3, (2, steps))
        expected = 0.3 * DISTANCES[name](model(words, True)[..., :3], teacher(words, True))
        assert_matches(gradients(lwf.penalty((words, labels)), model), gradients(expected, model))


def test_zero_before_a_task_ends_and_right_after(device):
    model = Tagger().to(device, torch.float64).eval()
    lwf, words = LwF(model), torch.randint(7, (2, 3))
    assert lwf.penalty(words) == 0
    with pytest.raises(ValueError, match="loader is empty"):
        lwf.consolidate([])
    assert lwf.tasks == 0
    lwf.consolidate([(torch.randint(7, (2, 4)), torch.randint(3, (2, 4)))])
    assert max(each.abs().max() for each in gradients(lwf.penalty(words), model)) < 1e-14


def test_classes_on_axis_1_or_on_an_axis_that_nothing_shows(device):
    model = nn.Conv1d(2, 3, 1).to(device, torch.float64)
    (lwf, teacher), x = consolidated(model), torch.randn(2, 2, 4).to(device, torch.float64)
    with pytest.raises(ValueError, match="class_dim="):
        lwf.penalty(x)
    expected = divergence(model(x).mT, teacher(x).mT)
    assert_matches(lwf.penalty((x, torch.randint(3, (2, 4)))), expected)


@pytest.mark.parametrize("padding", ["labels", "mask", "packed"])
def test_padding_counts_for_nothing(padding, device):
    model = Tagger().to(device, torch.float64).eval()
    words, lengths = torch.randint(7, (3, 4), device=device), torch.tensor([2, 4, 1])
    live = torch.arange(4) < lengths[:, None]

    def forward(model, words):
        if padding == "packed":
            return pack_padded_sequence(model(words), lengths, True, False), None
        return (model(words), None, live) if padding == "mask" else (model(words), ~live * -100)

    lwf, teacher = consolidated(model, forward=forward)
    expected = divergence(model(words, True)[live], teacher(words, True)[live])
    assert_matches(gradients(lwf.penalty(words), model), gradients(expected, model))


def test_both_start_from_a_reset_and_leave_the_live_state(device):
    model = bs.nn.Stateful(bs.nn.GRU(2, 3)).to(device, torch.float64)
    lwf, teacher = consolidated(model, likelihood="gaussian")
    x = torch.randn(4, 5, 2).to(device, torch.float64)
    model(x[:, :2])
    state, expected = model.state, mse(loop(model.layer, x)[0], loop(teacher.layer, x)[0])
    assert_matches(gradients(lwf.penalty(x), model), gradients(expected, model))
    assert model.state is state


def test_the_teacher_has_the_old_buffers_and_no_dropout(device):
    model = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
    lwf, teacher = consolidated(model.to(device, torch.float64))
    model(x := torch.randn(4, 2).to(device, torch.float64))
    twin = copy.deepcopy(model)
    twin[1].eval()
    torch.manual_seed(1)
    expected = gradients(divergence(twin(x), teacher(x)), twin)
    torch.manual_seed(1)
    assert_matches(gradients(lwf.penalty(x), model), expected)
    assert_matches(model.state_dict(), twin.state_dict(), 0)


@pytest.mark.parametrize("masked", [-1000.0, -torch.inf])
def test_a_class_that_the_teacher_masks_is_free(masked, device):
    model = nn.Linear(2, 3).to(device, torch.float64)
    model.unseen = nn.Buffer(torch.tensor([False, False, True], device=device))
    model.register_forward_hook(lambda self, _, logits: logits.masked_fill(self.unseen, masked))
    (lwf, teacher), x = consolidated(model), torch.randn(4, 2).to(device, torch.float64)
    model.unseen[2] = False
    expected = divergence(model(x)[:, :2], teacher(x)[:, :2])
    assert_matches(gradients(lwf.penalty(x), model), gradients(expected, model))


@pytest.mark.parametrize("kind", [int, list, set, torch.tensor])
def test_the_teacher_has_the_old_attributes(kind, device):
    def mask_unseen(self, _, logits):
        seen = range(self.seen) if kind is int else self.seen
        return logits.masked_fill(logits.new_tensor([c not in seen for c in range(3)]) > 0, -1e9)

    model, x = (
        nn.Linear(2, 3).to(device, torch.float64),
        torch.randn(4, 2).to(device, torch.float64),
    )
    model.register_forward_hook(mask_unseen)
    model.seen = 2 if kind is int else kind([0, 1])
    first, teacher = consolidated(model)
    model.seen = seen = 3 if kind is int else kind([0, 1, 2])
    torch.save(first.state_dict(), file := io.BytesIO())
    file.seek(0)
    (lwf := LwF(model)).load_state_dict(torch.load(file, weights_only=True))
    assert_matches(lwf.penalty(x), divergence(model(x)[:, :2], teacher(x)[:, :2]))
    assert model.seen is seen


def test_the_targets_of_a_regression_are_not_taken_for_classes(device):
    lwf, _ = consolidated(nn.Linear(2, 3).to(device))
    with pytest.raises(ValueError, match="check likelihood="):
        lwf.penalty((torch.randn(4, 2), -torch.ones(4, 3)))


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.heads = nn.Linear(2, 4), nn.ModuleList([nn.Linear(4, 3)])

    def forward(self, x):
        return torch.cat([head(self.trunk(x).tanh()) for head in self.heads], 1)


@pytest.mark.parametrize("name", ["categorical", "bernoulli", "gaussian"])
def test_an_added_head_is_free(name, device):
    model, x = Heads().to(device, torch.float64), torch.randn(4, 2).to(device, torch.float64)
    lwf, teacher = consolidated(model, temperature=3.0, likelihood=name)
    model.heads.append(nn.Linear(4, 2).to(x))
    expected = DISTANCES[name](model(x)[:, :3], teacher(x))
    assert_matches(gradients(lwf.penalty(x), model), gradients(expected, model))


@pytest.mark.parametrize("name", ["categorical", "function"])
def test_an_output_that_is_wholly_new_raises(name, device):
    model, x = Heads().to(device), torch.randn(4, 2, device=device)
    options = {"likelihood": likelihood_of(name), "forward": lambda m, x: (m(x)[:, -2:], None)}
    lwf, _ = consolidated(model, **options)
    model.heads.append(nn.Linear(4, 2).to(x))
    with pytest.raises(ValueError, match=r"teacher lacks, such as heads\.1\.weight"):
        lwf.penalty(x)


def test_a_head_that_shrank_raises_and_the_teacher_is_kept(device):
    model = nn.Sequential(nn.Linear(2, 3)).to(device, torch.float64)
    (lwf, teacher), x = consolidated(model), torch.randn(4, 2).to(device, torch.float64)
    head, model[0] = model[0], grown(model[0], 2, 2)
    with pytest.raises(ValueError, match="may only grow"):
        lwf.penalty(x)
    model[0] = head
    assert_matches(lwf.penalty(x), divergence(model(x), teacher(x)))


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.cpu_only)])
def test_a_closure_reads_the_teachers_weights(compile, device):
    """In a deep copy it would read the model's, and the penalty would be zero."""
    model = nn.ParameterDict({"rate": torch.tensor([0.5, 1.0])}).to(device, torch.float64)

    def forward(_, u0):
        options = {"rtol": 1e-10, "atol": 1e-12, "compile": compile}
        return bs.ode.solve(lambda t, u: -model["rate"] * u, u0, (0, 1), **options).ys[-1], None

    lwf, teacher = consolidated(model, likelihood="gaussian", forward=forward)
    u0 = torch.randn(3, 2).to(device, torch.float64)
    expected = mse(u0 * (-model["rate"]).exp(), u0 * (-teacher["rate"]).exp())
    assert_matches(gradients(lwf.penalty(u0), model), gradients(expected, model), 1e-8)


def test_a_parameter_that_is_held_outside_its_module_raises(device):
    model = nn.Linear(2, 3).to(device)
    weight = model.weight
    lwf, _ = consolidated(model, forward=lambda _, x: (x @ weight.T, None))
    with pytest.raises(ValueError, match="reads weight from a variable"):
        lwf.penalty(torch.randn(4, 2, device=device))


def test_a_loss_that_expects_labels_raises(device):
    model = nn.Linear(2, 3).to(device)
    lwf, _ = consolidated(model, likelihood=nn.CrossEntropyLoss(reduction="none"))
    with pytest.raises(ValueError, match="least where the two are equal"):
        lwf.penalty(torch.randn(4, 2))


def test_bad_input(device):
    model = nn.Sequential(nn.Linear(2, 3), nn.Softmax(-1)).to(device)
    with pytest.raises(ValueError, match="temperature must be above zero"):
        LwF(model, temperature=0)
    with pytest.raises(ValueError, match="needs logits"):
        LwF(model).consolidate([torch.randn(4, 2)])
    model[0].bias.data[0] = torch.nan
    with pytest.raises(ValueError, match=r"0\.bias is not finite"):
        LwF(model).consolidate()
