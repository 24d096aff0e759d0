"""Every aggregator and weighting that TorchJD exports, and what TorchJD itself does with each."""

import torch
from torchjd import aggregation
from torchjd.autojac import jac_to_grad

import backsweep as bs
from tests.models.parts import as_matrix, jacobian_by_loop
from tests.oracle import assert_matches

COUNT = 5  # losses
ARGUMENTS = {
    "CAGrad": lambda like: [0.5],
    "Constant": lambda like: [torch.arange(COUNT).to(like)],
    "CRMOGM": lambda like: [aggregation.MGDAWeighting()],
    "FairGrad": lambda like: [1.0],
    "GramianWeightedAggregator": lambda like: [aggregation.MGDAWeighting()],
    "Krum": lambda like: [1, 2],
    "NashMTL": lambda like: [COUNT],
    "TrimmedMean": lambda like: [1],
    "WeightedAggregator": lambda like: [aggregation.ExcessMTLWeighting(n_warmup_steps=1)],
}
ALL = [name for name in aggregation.__all__ if name not in ("Aggregator", "Weighting")]
NEED_CVXPY = ["CAGrad", "CAGradWeighting", "NashMTL"]
# These have no aggregator to show what they take. Their manuals say that it is a matrix [m, m].
ALONE = "CRMOGMWeighting", "MoDoWeighting", "SDMGradWeighting"


def make(name, like):
    arguments = ARGUMENTS.get(name.removesuffix("Weighting"), lambda like: [])
    return getattr(aggregation, name)(*arguments(like))


def as_aggregator(name, like):
    if name in ALONE:
        return aggregation.GramianWeightedAggregator(make(name, like))
    return make(name.removesuffix("Weighting"), like)


def by_torchjd(aggregator, jacobian):
    """Return the weights, or None, and the update."""
    flat = jacobian.new_zeros(jacobian.shape[1], requires_grad=True)
    flat.jac = jacobian
    return jac_to_grad([flat], aggregator), flat.grad


def update_of(parameters):
    return torch.cat([parameter.grad.flatten() for parameter in parameters])


def assert_steps_match(ours, theirs, device, taped=False, tolerance=1e-8):
    """Take three steps, so that state shows, with the same random numbers on both sides."""
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Tanh(), torch.nn.Linear(3, 2))
    parameters = list(model.to(device, torch.float64).parameters())
    for seed, x in enumerate(torch.randn(3, COUNT, 2, dtype=torch.float64, device=device)):
        model.zero_grad()
        with bs.record(model) as tape:
            losses = (model(x) - x).square().sum(1)
        jacobian = as_matrix(jacobian_by_loop(losses, parameters))
        torch.manual_seed(seed)
        weights, update = by_torchjd(theirs, jacobian)
        torch.manual_seed(seed)
        found = bs.descent.backward(losses, parameters, ours, tape=tape if taped else None)
        assert_matches(update_of(parameters), update, tolerance)
        assert (found is None) == (weights is None)
        if weights is not None:
            assert_matches(found, weights, tolerance)
