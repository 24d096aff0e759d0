"""Lightning's Trainer, against the loops that it stands for."""

import copy
import functools

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader

import backsweep as bs
from backsweep.integrations._optional import import_optional
from backsweep.integrations.lightning import ResetState
from tests.manual import assert_integration_is_documented, run_page
from tests.oracle import assert_matches, loop, make_layer

pytestmark = pytest.mark.filterwarnings(
    # Lightning's advice, which depends on the machine.
    "ignore:.*does not have many workers",
    "ignore:GPU available but not used",
    "ignore:.*LeafSpec.* is deprecated:FutureWarning",  # Lightning's use of PyTorch
    # Opacus, in the guide.
    "ignore:Secure RNG turned off",
    "ignore:Full backward hook is firing",
)


def trainer_on(device, host=lightning, **options):
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    if device.type != "strict":
        return host.Trainer(accelerator=device.type, devices=1, **quiet, **options)
    package = getattr(host, "pytorch", host)

    class Strict(package.accelerators.CPUAccelerator):
        def setup_device(self, device):
            pass

    strategy = package.strategies.SingleDeviceStrategy(device, Strict())
    return host.Trainer(strategy=strategy, devices=1, **quiet, **options)


def chunks(*sizes):
    return DataLoader([torch.randn(3, n, 2, dtype=torch.float64) for n in sizes], batch_size=None)


def first_rows(batch):
    return range(batch.shape[1])


class Steps:
    """A stateful model that notes what it puts out."""

    def __init__(self, detach=True):
        super().__init__()
        self.rnn = bs.nn.Stateful(make_layer("lstm", 2, 3), detach=detach)
        self.outputs = []

    def training_step(self, batch, batch_idx, dataloader_idx=0):
        output = self.rnn(batch)
        self.outputs.append(output.detach().cpu())
        return output.square().mean()

    validation_step = test_step = predict_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


class Forecaster(Steps, lightning.LightningModule):
    pass


def stream(layer, loader, carries):
    """Yield the loop's output for each batch, with the graph cut between them."""
    state = []
    for x in loader:
        output, *state = loop(layer, x, [s[:, : x.shape[1]].detach() for s in state if carries])
        yield output


@pytest.mark.parametrize("every", ["batch", "epoch"])
@pytest.mark.parametrize("detach", [True, False])
def test_fit_with_validation_inside_the_epoch_and_short_last_batches(device, every, detach):
    model, train, held_out = Forecaster(detach), chunks(4, 4, 4, 2), [chunks(4, 3), chunks(3, 3)]
    layer, carries = copy.deepcopy(model.rnn.layer), every == "epoch"
    callback = ResetState(every, keep=first_rows if carries else None)
    trainer = trainer_on(device, callbacks=[callback], max_epochs=2, val_check_interval=2)
    trainer.fit(model, train, held_out)

    def validate():
        return [output for loader in held_out for output in stream(layer, loader, carries)]

    expected, optimiser = validate(), torch.optim.SGD(layer.parameters(), lr=0.5)  # sanity check
    for _ in range(2):
        for index, output in enumerate(stream(layer, train, carries)):
            optimiser.zero_grad()
            output.square().mean().backward()
            optimiser.step()
            expected += [output, *(validate() if index % 2 else [])]
    assert_matches(model.outputs, expected)
    assert_matches(list(model.parameters()), list(layer.parameters()))
    assert model.rnn.state is None


def test_each_evaluation_of_a_closure_starts_from_the_same_state(device):
    class Repeating(Forecaster):
        validation_step = None

        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=3)

    model, loader = Repeating(), chunks(4, 4)
    layer, states = copy.deepcopy(model.rnn.layer), [[]]
    options = {"callbacks": [ResetState("epoch")], "max_epochs": 1}
    trainer_on(device, **options).fit(model, loader)
    optimiser = torch.optim.LBFGS(layer.parameters(), lr=0.1, max_iter=3)

    def closure(x, start):
        optimiser.zero_grad()
        output, *state = loop(layer, x, start)
        states.append([each.detach() for each in state])
        (loss := output.square().mean()).backward()
        return loss

    for x in loader:
        optimiser.step(functools.partial(closure, x, states[-1]))
    assert_matches(list(model.parameters()), list(layer.parameters()), 1e-9)


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_evaluation_starts_afresh_and_gives_the_state_back(device, stage):
    model, loaders = Forecaster(), [chunks(2, 2), chunks(3, 3)]
    model.rnn(torch.randn(3, 5, 2, dtype=torch.float64))
    state = model.rnn.state
    getattr(trainer_on(device, callbacks=[ResetState("epoch")]), stage)(model, loaders)
    expected = [output for loader in loaders for output in stream(model.rnn.layer, loader, True)]
    assert_matches(model.outputs, expected)
    assert_matches(model.rnn.state, state, 0)


def test_a_short_batch_is_not_guessed_at_and_the_error_leaves_the_state(device):
    model = Forecaster()
    model.rnn(torch.randn(3, 5, 2, dtype=torch.float64))
    state = model.rnn.state
    with pytest.raises(ValueError, match=r"batch of 2, but .* has 4.*keep"):
        trainer_on(device, callbacks=[ResetState("epoch")]).test(model, chunks(4, 2))
    assert_matches(model.rnn.state, state, 0)


def test_the_package_under_its_other_name(device):
    class Other(Steps, pytorch_lightning.LightningModule):
        pass

    model, loader = Other(), chunks(4, 2)
    trainer_on(device, pytorch_lightning, callbacks=[ResetState()]).predict(model, loader)
    assert_matches(model.outputs, list(stream(model.rnn.layer, loader, False)))


@pytest.mark.cpu_only
def test_bad_arguments():
    with pytest.raises(ValueError, match="'batch' or 'epoch'"):
        ResetState("step")
    with pytest.raises(ValueError, match="Pass every='epoch'"):
        ResetState(keep=first_rows)
    with pytest.raises(TypeError, match="function from a batch"):
        ResetState("epoch", keep=[0, 1])


@pytest.mark.cpu_only
def test_a_missing_host_is_named():
    with pytest.raises(ModuleNotFoundError, match="pip install no_such_host"):
        import_optional("no_such_host.part")


@pytest.fixture(scope="module")
def guide():
    """Run the guide's examples in order, and return their names."""
    torch.manual_seed(0)
    return run_page("integrations.md")


@pytest.mark.parametrize("is_scaled", [False, pytest.param(True, marks=pytest.mark.cpu_only)])
def test_the_guides_recipe_for_jacobian_descent(is_scaled, device, guide):
    # Autocast leaves float64 alone, so only the loss scale differs.
    scaled = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    options = {"max_epochs": 1, "plugins": [scaled] if is_scaled else None}
    model = guide["TwoTasks"]().double()
    twin = copy.deepcopy(model)
    batches = [tuple(torch.randn(4, *s).double() for s in [(6, 3), (2,)]) for _ in range(3)]
    trainer_on(device, **options).fit(model, DataLoader(batches, batch_size=None))

    trunk, optimiser = list(twin.trunk.parameters()), twin.configure_optimizers()
    for x, y in batches:
        features = loop(twin.trunk, x.transpose(0, 1))[1][-1]
        losses = [(h(features)[:, 0] - y[:, i]).square().mean() for i, h in enumerate(twin.heads)]
        rows = [torch.autograd.grad(loss, trunk, retain_graph=True) for loss in losses]
        a, b = map(nn.utils.parameters_to_vector, rows)
        optimiser.zero_grad()
        sum(losses).backward()
        conflict = (a @ b).clamp(max=0)  # With two losses, UPGrad has a closed form.
        update = (a + b - conflict * (a / (a @ a) + b / (b @ b))) / 2
        update = update.split([p.numel() for p in trunk])
        for parameter, part in zip(trunk, update, strict=True):
            parameter.grad = part.view_as(parameter)
        optimiser.step()
    torch.testing.assert_close(list(model.parameters()), list(twin.parameters()))


@pytest.mark.cpu_only
def test_reference():
    assert_integration_is_documented(ResetState)
