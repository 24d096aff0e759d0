"""Twelve hybrid problems, whose losses and gradients come from closed forms or from collocation."""

import json
from pathlib import Path

import pytest
import torch

from backsweep import ode

CASES = json.loads(Path(__file__).with_name("hybrid_cases.json").read_text())["cases"]


class Model:
    """A case's expressions. A parameter that an affect assigns is a state with zero derivative."""

    def __init__(self, case, tensor):
        self.case = case
        self.leaves = {name: tensor([x]) for name, x in (case["u0"] | case["params"]).items()}
        assigned = {name for callback in case["callbacks"] for name in callback["affect"]}
        self.u0 = {name: self.leaves[name] for name in {*case["state"], *assigned}}
        self.zero = tensor([0.0], grad=False)

    def evaluate(self, expression, t=None, u=None):
        names = {"tanh": torch.tanh, "t": t} | self.leaves | (u or {})
        value = eval(expression, names)
        return value if isinstance(value, torch.Tensor) else self.zero + value

    def field(self, t, u):
        rates = dict(zip(self.case["state"], self.case["rhs"], strict=True))
        return {name: self.evaluate(rates.get(name, "0"), t, u) for name in u}

    def callback(self, spec):
        def affect(t, u):
            return u | {name: self.evaluate(value, t, u) for name, value in spec["affect"].items()}

        def condition(t, u):
            return self.evaluate(spec.get("condition") or spec["only_if"], t, u)

        if spec["kind"] == "continuous":
            return ode.ContinuousCallback(condition, affect, spec["direction"], spec["terminate"])
        times = [self.evaluate(time) for time in spec["times"]]
        if spec["only_if"]:
            return ode.DiscreteCallback(condition, affect, times)
        return ode.PresetTimeCallback(times, affect)

    def loss(self, sol):
        loss = self.evaluate(self.case["save_loss"], u=sol.ys)[sol.valid].sum()
        for index, spec in enumerate(self.case["callbacks"]):
            if spec.get("event_loss"):
                terms = self.evaluate(spec["event_loss"], sol.events.times, sol.events.before)
                loss = loss + terms[sol.events.callback == index].sum()
        return loss


@pytest.mark.quick_cases(5)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_loss_and_gradient(case, sensitivity, either_path, tensor):
    if case["stiff"] and sensitivity == ode.DiscreteAdjoint(checkpoints=3):
        sensitivity = ode.DiscreteAdjoint(checkpoints=32)  # Three would take minutes.
    # Eagerly, Kvaerno5 would take a minute.
    is_quick = either_path == "compiled" and sensitivity in (
        ode.Backprop(),
        ode.InterpolatingAdjoint(),
    )
    model, stiff = Model(case, tensor), ode.Kvaerno5() if is_quick else ode.Rodas5P()
    solver = stiff if case["stiff"] else ode.Tsit5()
    sol = ode.solve(
        model.field,
        model.u0,
        case["tspan"],
        saveat=case["saveat"],
        save_side=case["save_side"],
        callbacks=[model.callback(spec) for spec in case["callbacks"]],
        solver=solver,
        sensitivity=sensitivity,
        rtol=1e-9,
        atol=1e-12,
    )
    loss = model.loss(sol)
    assert loss.item() == pytest.approx(case["loss"], rel=1e-5)
    assert sol.events.times[:, 0].tolist() == pytest.approx(case["event_times"], rel=1e-5)
    states = torch.stack([sol.ys[name][sol.valid] for name in case["state"]], 1)
    torch.testing.assert_close(states, tensor(case["saved_states"]), rtol=1e-5, atol=0)

    if case["stiff"] and isinstance(sensitivity, ode.BacksolveAdjoint):
        with pytest.raises(ode.SolveError, match="InterpolatingAdjoint"):
            loss.backward()
        return
    loss.backward()
    gradients = {name: leaf.grad.item() for name, leaf in model.leaves.items()}
    assert gradients == pytest.approx(case["grad_u0"] | case["grad_params"], rel=1e-5, abs=0)
