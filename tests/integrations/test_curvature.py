"""The recipes of the curvature guide, beside the explicit matrices of a plain float64 loop."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.manual import run_page
from tests.oracle import loop

pytestmark = pytest.mark.cpu_only


class Stock(nn.LSTM):
    def __init__(self):
        super().__init__(2, 2, batch_first=True)

    def forward(self, x):
        return super().forward(x)[0][:, -1]


def logits_of(model, weights, x):
    shapes = {name: p.shape for name, p in model.named_parameters()}
    pieces = weights.split([shape.numel() for shape in shapes.values()])
    named = {name: t.view(shapes[name]) for name, t in zip(shapes, pieces, strict=True)}
    own = {name.removeprefix("rnn."): value for name, value in named.items()}
    last = loop(model.rnn, x.double().transpose(0, 1), parameters=own)[0][-1]
    return last @ named["head.weight"].T + named["head.bias"]


def assert_near(actual, expected, tolerance=1e-5):
    bound = tolerance * expected.abs().max().item()
    torch.testing.assert_close(torch.as_tensor(actual).double(), expected, rtol=0, atol=bound)


def test_every_recipe_gives_the_values_of_a_plain_loop():
    found = run_page("curvature.md")
    model, x, y, test_x, test_y = map(found.get, ["model", "x", "y", "test_x", "test_y"])
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().double()
    identity = torch.eye(len(weights), dtype=torch.float64)

    def linearised(x, y):
        """Return the logits, their Jacobian [samples, classes, weights], and each gradient."""
        logits = logits_of(model, weights, x)
        jacobian = torch.func.jacrev(lambda w: logits_of(model, w, x))(weights)
        residuals = logits.softmax(1) - F.one_hot(y, 3)
        return logits, jacobian, torch.einsum("nc,ncw->nw", residuals, jacobian)

    logits, jacobian, rows = linearised(x, y)
    test_logits, test_jacobian, test_rows = linearised(test_x, test_y)
    assert_near(found["scores"], rows @ test_rows.T)

    p = logits.softmax(1)
    in_logits = p.diag_embed() - p[:, :, None] * p[:, None]
    ggn = (jacobian.mT @ in_logits @ jacobian).mean(0)
    assert_near(found["product"], ggn @ found["vector"].double())

    gradient = torch.func.grad(lambda w: F.cross_entropy(logits_of(model, w, x), y))
    hessian = torch.func.jacrev(gradient)(weights)
    assert_near(found["hessian"] @ found["vector"], hessian @ found["vector"].double())
    assert_near(found["sharpness"], torch.linalg.eigvalsh(hessian)[-1], 1e-4)

    precision = len(x) * ggn + identity
    assert_near(found["posterior"].posterior_precision, precision)
    variances = (test_jacobian @ precision.inverse() * test_jacobian).sum(2)
    probit = test_logits / (1 + math.pi / 8 * variances).sqrt()
    assert_near(found["probabilities"], probit.softmax(1))
    fit = F.cross_entropy(logits, y, reduction="sum")
    assert_near(found["evidence"], -fit - (precision.logdet() + weights @ weights) / 2)

    directions = torch.linalg.solve(ggn + 0.1 * identity, test_rows.T)
    assert_near(found["influence"], rows @ directions / len(x), 1e-3)  # The solver stops at 1e-4.
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="The gap is oneDNN's.")
@pytest.mark.parametrize("name", ["GGNLinearOperator", "HessianLinearOperator", "Laplace"])
def test_what_the_guide_says_of_torchs_own_layer(name):
    import curvlinops  # here, so that only the worker that runs this pays for them
    import laplace

    def run(dtype):
        model = nn.Sequential(Stock(), nn.Linear(2, 2)).to(dtype)
        data = torch.utils.data.TensorDataset(torch.randn(2, 3, 2, dtype=dtype), torch.arange(2))
        loader = torch.utils.data.DataLoader(data, 2)
        if name == "Laplace":
            return laplace.Laplace(model, "classification", "all", "full").fit(loader)
        return getattr(curvlinops, name)(
            model, nn.CrossEntropyLoss(), [*model.parameters()], loader
        )

    with pytest.raises(NotImplementedError, match="forward AD with mkldnn_rnn_layer"):
        run(torch.float32)
    run(torch.float64)
