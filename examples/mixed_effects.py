"""Fit a nonlinear mixed-effects model to 59 infants, by Laplace's approximation and by FOCE-I.

    CL = θ1 WGT exp(η1)      V = θ2 WGT (1 + θ3 [APGR < 5]) exp(η2)      dA/dt = -CL / V A
    measured = A / V (1 + ε)      η ~ N(0, diag(Ω1, Ω2))      ε ~ N(0, Σ)

Every derivative, up to the fourth, is exact, and goes through a compiled solve of all the infants.
The objective is NONMEM's: -2 log likelihood, without the constant.

`p` is [infants, 6]: each infant has a copy of the parameters, so that a backward pass gives each
one's gradient, for the sandwich. `eta` is [infants, 2].
"""

import torch
from phenobarbital import Infants, read_infants
from torch import Tensor

import backsweep as bs

NAMES = "θ1, L/h/kg", "θ2, L/kg", "θ3", "Ω1", "Ω2", "Σ"
START = 0.005, 1.0, 0.1, 0.05, 0.05, 0.02

# FOCE with interaction, and sandwich standard errors. data/README.md has the source.
NONMEM_ESTIMATES = 0.00469555, 0.984258, 0.158920, 0.0293508, 0.0279060, 0.0132410
NONMEM_ERRORS = 0.000210036, 0.0268952, 0.0837623, 0.0134153, 0.00747651, 0.00227940
NONMEM_OBJECTIVE = 586.276056


def predict(infants: Infants, p: Tensor, eta: Tensor) -> Tensor:
    """Return the concentrations, [infants, rows], with 1 where none was measured."""
    weight, low_apgar = infants.weight[0], infants.apgar[0] < 5
    clearance = p[:, 0] * weight * eta[:, 0].exp()
    volume = p[:, 1] * weight * (1 + p[:, 2] * low_apgar) * eta[:, 1].exp()
    rate = clearance / volume
    doses = bs.ode.PresetTimeCallback(
        infants.at_rows_with(infants.dose), lambda t, amount, dose: amount + dose, infants.dose
    )
    solution = bs.ode.solve(
        lambda t, amount: -rate * amount,
        torch.zeros_like(weight),
        (0, infants.hours.nan_to_num().amax(0)),
        saveat=infants.at_rows_with(infants.measured),
        callbacks=[doses],
        rtol=1e-8,
        compile=True,
    )
    return (solution.ys / volume).where(solution.valid, 1).T


def joint(infants: Infants, p: Tensor, eta: Tensor) -> Tensor:
    """Return -2 log density of each infant's measurements and η."""
    omega, sigma = p[:, 3:5], p[:, 5:]
    predicted, measured = predict(infants, p, eta), infants.measured.T.nan_to_num()
    variance = sigma * predicted**2
    misfit = variance.log() + (measured - predicted) ** 2 / variance
    return misfit.where(measured > 0, 0).sum(1) + (omega.log() + eta**2 / omega).sum(1)


def derivative(y: Tensor, x: Tensor) -> Tensor:
    """Return each infant's gradient if y is [infants], or its Jacobian if y is [infants, m]."""
    if y.ndim == 2:
        return torch.stack([derivative(column, x) for column in y.T], 1)
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]  # No infant affects another.


def hessian(infants: Infants, p: Tensor, eta: Tensor) -> Tensor:
    """Return the second derivatives of `joint` in η, which Laplace's approximation uses."""
    return derivative(derivative(joint(infants, p, eta), eta), eta)


def expected_hessian(infants: Infants, p: Tensor, eta: Tensor) -> Tensor:
    """Return the expectation of `hessian` over the measurements, which FOCE-I uses instead."""
    omega, sigma = p[:, 3:5], p[:, 5, None, None]
    logs = predict(infants, p, eta).log()
    weights = torch.zeros_like(logs, requires_grad=True)  # for a pass for each η, not for each row
    slopes = derivative(derivative((weights * logs).sum(1), eta), weights)  # [infants, 2, rows]
    return (2 / sigma + 4) * slopes @ slopes.mT + torch.diag_embed(2 / omega)


def find_modes(infants: Infants, p: Tensor) -> tuple[Tensor, Tensor]:
    """Return the η that minimises `joint` for each infant, and the inverse Hessians there."""
    eta = p.new_zeros(len(p), 2)
    for _ in range(50):
        gradient = derivative(joint(infants, p, eta.requires_grad_()), eta)
        values, vectors = torch.linalg.eigh(derivative(gradient, eta).detach())
        inverse = vectors / values.abs()[:, None] @ vectors.mT  # downhill, even where not convex
        step = (inverse @ gradient.detach()[..., None])[..., 0]
        eta = eta.detach() - step / (2 * step.norm(dim=1, keepdim=True)).clamp(min=1)  # at most 0.5
        if step.abs().max() < 1e-8:
            return eta, inverse
    raise RuntimeError("Newton's method did not find every infant's η. Try another START.")


def objective(infants: Infants, p: Tensor, curvature=hessian) -> Tensor:
    """Return each infant's -2 log likelihood, with η integrated out."""
    eta, inverse = find_modes(infants, p.detach())
    eta.requires_grad_()
    # Newton steps from the mode stay there, but each makes one more order of dη/dp exact.
    for _ in range(2):
        eta = eta - (inverse @ derivative(joint(infants, p, eta), eta)[..., None])[..., 0]
    return joint(infants, p, eta) + (curvature(infants, p, eta) / 2).logdet()


def fit(infants: Infants, curvature=hessian) -> Tensor:
    """Return the parameters that minimise the objective."""
    start = infants.weight.new_tensor(START)
    is_positive = torch.tensor([name != "θ3" for name in NAMES])
    x = torch.zeros_like(start, requires_grad=True)
    optimiser = torch.optim.LBFGS(
        [x], max_iter=100, tolerance_grad=1e-4, line_search_fn="strong_wolfe"
    )

    def parameters() -> Tensor:
        return torch.where(is_positive, start * x.exp(), start + x)

    def loss() -> Tensor:
        value = objective(infants, parameters().expand(infants.hours.shape[1], -1), curvature).sum()
        (x.grad,) = torch.autograd.grad(value, x)
        return value.detach()

    optimiser.step(loss)
    return parameters().detach()


def summarise(infants: Infants, estimates: Tensor, curvature=hessian) -> tuple[Tensor, ...]:
    """Return the objective, and standard errors from the sandwich and from the Hessian alone."""
    p = estimates.repeat(infants.hours.shape[1], 1).requires_grad_()
    values = objective(infants, p, curvature)
    scores = derivative(values / 2, p)
    covariance = derivative(scores, p).sum(0).inverse()  # NONMEM's R⁻¹
    sandwich = covariance @ scores.T @ scores @ covariance  # and its default, R⁻¹ S R⁻¹
    return values.sum().detach(), *(c.diag().sqrt().detach() for c in (sandwich, covariance))


def main() -> None:
    infants = Infants(*(column.double() for column in read_infants()))

    def show(label: str, numbers) -> None:
        print(f"{label:24}", *(f"{number:#12.4g}" for number in numbers), sep="")

    print(f"{'':24}", *(f"{name:>12}" for name in NAMES), sep="")
    for method, curvature in ("Laplace", hessian), ("FOCE-I", expected_hessian):
        estimates = fit(infants, curvature)
        value, sandwich_errors, hessian_errors = summarise(infants, estimates, curvature)
        print(f"{method}, objective {value:.3f}")
        show("  estimate", estimates)
        show("  sandwich SE", sandwich_errors)
        show("  Hessian SE", hessian_errors)
    print(f"NONMEM's FOCE-I, objective {NONMEM_OBJECTIVE:.3f}")
    show("  estimate", NONMEM_ESTIMATES)
    show("  sandwich SE", NONMEM_ERRORS)


if __name__ == "__main__":
    main()
