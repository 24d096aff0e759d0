"""A model for every likelihood, and importances from one sample and one target at a time."""

import itertools

import torch
from torch import nn
from torch.nn import functional as F

import backsweep as bs
from tests.oracle import loop


class Tagger(nn.Module):
    """Words [B, T] to logits [B, T, C]; to [B, C] if it is `pooled`."""

    def __init__(self, classes=3, pooled=False):
        super().__init__()
        self.table = nn.Embedding(7, 4)
        self.rnn = bs.nn.LSTM(4, 5, num_layers=2, batch_first=True, dropout=0.5)
        self.norm, self.head, self.pooled = nn.LayerNorm(5), nn.Linear(5, classes), pooled

    def forward(self, words, oracle=False):
        x = self.table(words)
        y = loop(self.rnn, x.transpose(0, 1))[0].transpose(0, 1) if oracle else self.rnn(x)[0]
        return self.head(self.norm(y[:, -1] if self.pooled else y))


def batches(*tensors, size):
    return list(zip(*(tensor.split(size) for tensor in tensors), strict=True))


def flat(tensors):
    return torch.cat([tensor.to_dense().flatten() for tensor in tensors])


def gradients(loss, model):
    """Return the loss, and then its gradients."""
    found = torch.autograd.grad(loss, list(model.parameters()), None, True, materialize_grads=True)
    return [loss, *found]


def mse(output, target):
    """The strict device cannot run `mse_loss`, which resizes its result."""
    return (output - target).square().mean()


def huber(output, target):
    return F.huber_loss(output, target, reduction="none")


def backward(method, loss, batch, weight=1):
    """Fill `.grad` as a training step with `method` does."""
    if isinstance(method, bs.continual.GEM | bs.continual.AGEM):
        loss.backward()
        method.project()
    else:
        given = [batch] if isinstance(method, bs.continual.LwF) else []
        (loss + weight * method.penalty(*given)).backward()


def drift(model):
    """Move the parameters, as another task's training would."""
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)


def grown(head, kept, outputs):
    """Return a new head, whose first `kept` rows are those of `head`."""
    new = nn.Linear(head.in_features, outputs).to(head.weight)
    new.weight.data[:kept], new.bias.data[:kept] = head.weight.data[:kept], head.bias.data[:kept]
    return new


def nearest_in_cone(gradient, references):
    """Return the nearest vector that opposes no reference, by trying every set of active ones."""
    gradient, references, candidates = gradient.cpu(), references.cpu(), []
    for active in itertools.product([False, True], repeat=len(references)):
        rows = references[list(active)]
        candidates.append(gradient - torch.linalg.pinv(rows) @ rows @ gradient)
    feasible = [each for each in candidates if (references @ each > -1e-11).all()]
    return min(feasible, key=lambda each: (each - gradient).norm())


def negative_log_likelihood(likelihood, output, target):
    if likelihood == "categorical":
        return F.cross_entropy(output.view(-1, output.shape[-1]), target.view(-1), reduction="sum")
    if likelihood == "bernoulli":
        return F.binary_cross_entropy_with_logits(output, target, reduction="sum")
    return (output - target).square().sum() / 2


def every_target(likelihood, output):
    """Yield each target of a sample and its chance. For a Gaussian, signs have its moments."""
    if likelihood == "categorical":
        shape, values = output.shape[:-1], range(output.shape[-1])
    else:
        shape, values = output.shape, (0.0, 1.0)
    for choice in itertools.product(values, repeat=shape.numel()):
        target = torch.tensor(choice, device=output.device).view(shape)
        target = target.long() if likelihood == "categorical" else target.double()
        if likelihood == "gaussian":
            yield output + 2 * target - 1, 0.5 ** shape.numel()
        else:
            yield target, (-negative_log_likelihood(likelihood, output, target)).exp()


def mean_by_loop(model, terms, samples, power=2):
    """`terms` yields a loss and its weight."""
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    totals = {name: torch.zeros_like(p) for name, p in model.named_parameters()}
    for loss, weight in terms:
        found = torch.autograd.grad(loss, list(named.values()), None, True, materialize_grads=True)
        for name, gradient in zip(named, found, strict=True):
            totals[name] += weight * gradient.abs() ** power / samples
    return totals


def fisher_by_loop(model, outputs, likelihood="categorical", targets=None):
    """`outputs` has one for each sample, without padding. With no targets it is exact."""

    def terms():
        for row, output in enumerate(outputs):
            pairs = (
                every_target(likelihood, output.detach())
                if targets is None
                else [(targets[row], 1)]
            )
            for target, chance in pairs:
                yield negative_log_likelihood(likelihood, output, target), chance

    return mean_by_loop(model, terms(), len(outputs))
