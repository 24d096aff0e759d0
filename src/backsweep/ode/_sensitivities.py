"""The ways in which `solve` can be differentiated. `_adjoints` has their algorithms."""

from dataclasses import dataclass

from backsweep.ode._arguments import count


class Sensitivity:
    """The base class of the four sensitivities, for annotations. Each serves every callback.

    Example:
        >>> sensitivity: bs.ode.Sensitivity = bs.ode.Backprop()
    """


@dataclass(frozen=True)
class DiscreteAdjoint(Sensitivity):
    """The exact gradient of the steps taken, each of which is repeated in the backward pass.

    It is the default, and has every gradient mode, to the third order. With checkpoints it has
    first derivatives in reverse mode.

    Example:
        >>> u0, adjoint = torch.ones(1, requires_grad=True), bs.ode.DiscreteAdjoint(checkpoints=16)
        >>> sol = bs.ode.solve(lambda t, u: -u, u0, (0, 1), sensitivity=adjoint)
        >>> torch.autograd.grad(sol.u_final, u0)
        (tensor([0.3679]),)

    Args:
        checkpoints: the most states to keep, though never fewer than 2; by default, all.
            The backward pass solves again between them, and holds as many at each of
            `log(steps) / log(checkpoints)` levels.

    References:
        Gholami, Keutzer and Biros, ANODE: Unconditionally accurate memory-efficient gradients for
        neural ODEs, IJCAI 2019.
    """

    checkpoints: int | None = None

    def __post_init__(self) -> None:
        if self.checkpoints is not None:
            object.__setattr__(
                self, "checkpoints", count(self.checkpoints, "checkpoints", 1, 2**31)
            )


@dataclass(frozen=True)
class InterpolatingAdjoint(Sensitivity):
    """Solve the adjoint equation `λ' = -λ ∂f/∂u` backwards, along the stored dense output.

    Choose it for a gradient with its own error control. It stops at every save. With fixed steps
    or a mass matrix, this and `BacksolveAdjoint` give the discrete adjoint.

    Example:
        >>> u0, adjoint = torch.ones(1, requires_grad=True), bs.ode.InterpolatingAdjoint()
        >>> sol = bs.ode.solve(lambda t, u: -u, u0, (0, 1), sensitivity=adjoint)
        >>> torch.autograd.grad(sol.u_final, u0)
        (tensor([0.3679]),)

    Args:
        checkpointing: keep 16 states instead, and solve again between them.

    References:
        Serban and Hindmarsh, CVODES, the sensitivity-enabled ODE solver in SUNDIALS, ASME IDETC,
        2005.
    """

    checkpointing: bool = False


@dataclass(frozen=True)
class BacksolveAdjoint(Sensitivity):
    """Solve the state backwards beside the adjoint, keeping saves, events and 16 states.

    That is unstable for dissipative problems. The backward pass raises if the state drifts.

    Example:
        >>> u0, adjoint = torch.ones(1, requires_grad=True), bs.ode.BacksolveAdjoint()
        >>> sol = bs.ode.solve(lambda t, u: -u, u0, (0, 1), sensitivity=adjoint)
        >>> torch.autograd.grad(sol.u_final, u0)
        (tensor([0.3679]),)

    References:
        Chen, Rubanova, Bettencourt and Duvenaud, Neural ordinary differential equations, NeurIPS
        2018.
    """


@dataclass(frozen=True)
class Backprop(Sensitivity):
    """Plain autograd through the steps: forward mode, and derivatives up to the third order.

    It keeps the whole graph, which saves a second solve under `create_graph=True`. In a compiled
    solve it is the default's kernels.

    Example:
        >>> def final(k):
        ...     options = {"sensitivity": bs.ode.Backprop()}
        ...     return bs.ode.solve(lambda t, u: -k * u, torch.ones(1), (0, 1), **options).u_final
        >>> torch.autograd.functional.hessian(final, torch.tensor(1.0))
        tensor(0.3679)
    """


SENSITIVITIES = DiscreteAdjoint, InterpolatingAdjoint, BacksolveAdjoint, Backprop
