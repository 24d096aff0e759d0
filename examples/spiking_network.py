"""Train leaky integrate-and-fire neurons through their exact spike times, with no surrogate.

The task is to tell which of three rings a point lies in. Its coordinates arrive as the times of
input spikes, and the answer is the output neuron that fires first. Time is in units of the
membrane's time constant, and voltage in units of the threshold.
"""

import argparse
import math
from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional as F

import backsweep as bs

INPUTS, HIDDEN, CLASSES, BATCH = 5, 30, 3, 32
SYNAPSE, END = 0.5, 6.0  # a current's decay time, and a trial's length
ANSWER, SOFTNESS = 1.3, 0.05  # about when the outputs should fire, and the lead that counts
# A silent neuron has no spike time, and so no gradient. This drive makes each output fire unaided,
# and the trial is long enough for inhibition to wear off.
DRIVE = torch.cat([torch.zeros(HIDDEN), torch.full((CLASSES,), 1.2)])

Neurons = tuple[Tensor, Tensor]  # voltages and synaptic currents, each [B, HIDDEN + CLASSES]


def rings(count: int) -> tuple[Tensor, Tensor]:
    """Return the input spikes' times, [INPUTS, count], and each point's ring."""
    ring, angle = torch.randint(CLASSES, (count,)), 2 * math.pi * torch.rand(count)
    radius = (ring + 0.7 * torch.rand(count)) / (2 * CLASSES)
    point = 0.5 + radius * torch.stack([angle.cos(), angle.sin()])
    # Neurons sense only differences of times, so the last input is a reference.
    return torch.cat([point, 1 - point, torch.zeros(1, count)]), ring


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.to_hidden = nn.Parameter(1.2 + 1.5 * torch.randn(INPUTS, HIDDEN))
        self.to_output = nn.Parameter(0.03 + 0.1 * torch.randn(HIDDEN, CLASSES))

    def forward(self, inputs: Tensor) -> bs.ode.Events:
        def leak(t: Tensor, neurons: Neurons) -> Neurons:
            voltage, current = neurons
            return DRIVE + current - voltage, -current / SYNAPSE

        def receive(t: Tensor, neurons: Neurons, weights: Tensor) -> Neurons:
            voltage, current = neurons
            return voltage, current + F.pad(weights, (0, CLASSES))

        def fire(t: Tensor, neurons: Neurons, fired: Tensor) -> Neurons:
            voltage, current = neurons
            sent = fired[:, :HIDDEN].to(current.dtype) @ self.to_output
            return voltage * ~fired, current + F.pad(sent, (HIDDEN, 0))

        callbacks = [
            bs.ode.PresetTimeCallback(inputs, receive, values=self.to_hidden[:, None]),
            bs.ode.ContinuousCallback(lambda t, neurons: neurons[0] - 1, fire, direction=1),
        ]
        rest = torch.zeros(inputs.shape[1], HIDDEN + CLASSES)
        return bs.ode.solve(
            leak, (rest, rest), (0, END), callbacks=callbacks, rtol=1e-4, atol=1e-4, compile=True
        ).events


def first_spikes(events: bs.ode.Events) -> Tensor:
    """Return when each output first fired, [B, CLASSES], or END if it never did."""
    return events.times[..., None].where(events.fired[..., HIDDEN:], END).amin(0)


def train(network: Network, steps: int) -> None:
    optimiser = torch.optim.Adam(network.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        inputs, ring = rings(BATCH)
        optimiser.zero_grad()
        times = first_spikes(network(inputs))
        # Cross-entropy sees only differences, and would let all the outputs drift past the end.
        drift = 0.3 * (times - ANSWER).square().mean()
        (F.cross_entropy(-times / SOFTNESS, ring) + drift).backward()
        # A voltage that barely reaches the threshold gives its spike time a huge gradient.
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimiser.step()
        schedule.step()


def raster(panel: Axes, inputs: Tensor, events: bs.ode.Events, trial: int, ring: int) -> None:
    event, neuron = events.fired[:, trial].nonzero().T
    times, is_hidden = events.times[event, trial], neuron < HIDDEN
    panel.plot(inputs[:, trial], torch.arange(INPUTS) - INPUTS - 2, "|", color="gray", markersize=4)
    panel.plot(times[is_hidden], neuron[is_hidden], "k|", markersize=4)
    for output in range(CLASSES):
        own = times[neuron == HIDDEN + output]
        color = "C2" if output == ring else "C3"
        panel.plot(own, torch.full_like(own, HIDDEN + 3 + 3 * output), "o", color=color, ms=4)
    panel.set_yticks([-5, HIDDEN / 2, HIDDEN + 6], ["inputs", "hidden", "outputs"])
    panel.set_xlim(-0.1, 2.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("spiking_network.png"))
    options = parser.parse_args()

    torch.manual_seed(options.seed)
    network, (inputs, ring) = Network(), rings(500)
    figure = Figure((9, 4.5), layout="constrained")
    rows = figure.subplots(2, CLASSES, sharex=True, sharey=True)

    print(f"{'':16}{'spikes':>10}{'accuracy':>10}")
    for name, steps, panels in zip(("before", "after"), (0, options.steps), rows, strict=True):
        train(network, steps)
        with torch.no_grad():
            events = network(inputs)
        accuracy = (first_spikes(events).argmin(1) == ring).float().mean()
        print(f"{name + ' training':16}{events.fired.sum() / len(ring):10.1f}{accuracy:10.3f}")
        for shown, panel in enumerate(panels):
            raster(panel, inputs, events, ring.tolist().index(shown), shown)
            panel.set_title(f"ring {shown}, {name} training", fontsize="medium")
    figure.suptitle("The first test point of each ring. The green output should fire first.")
    figure.supxlabel("time, in membrane time constants")
    figure.savefig(options.plot, dpi=90)


if __name__ == "__main__":
    main()
