"""Models in which one sample's data reaches another's loss, and near misses in which none does."""

import functools
import itertools

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence

import backsweep as bs
from tests.models.parts import LENGTHS, B, cube, on_rows, parts, per_row, words

COUPLED, INDEPENDENT = {}, {}


def coupled(build):
    COUPLED[build.__name__] = build
    return build


def independent(build):
    INDEPENDENT[build.__name__] = build
    return build


class Functional(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def batch_statistics(x):
    return F.batch_norm(x, None, None, training=True)


def behind(make, shape, setting):
    """A backbone that ends in `make()`, and a head."""
    m = parts(first=nn.Linear(shape[-1], shape[-1]), norm=make(), head=nn.Linear(shape[-1], B))
    m.first.requires_grad_(setting in ("trained", "detached", "zero head"))
    m.norm.requires_grad_(setting != "frozen")

    def forward(x):
        with torch.set_grad_enabled(setting != "no_grad"):
            features = m.norm(m.first(x))
        if setting == "zero head":
            nn.init.zeros_(m.head.weight)
        return per_row(m.head(features.detach() if setting == "detached" else features))

    return m, forward, torch.randn(shape)


def each_alone(norm, keep_axis):
    rows = (lambda x: x.split(1)) if keep_axis else torch.unbind
    module = Functional(lambda x: torch.stack([module.norm(row) for row in rows(x)]))
    module.norm = norm
    return module


SETTINGS = "trained", "first trained", "frozen", "no_grad", "detached", "zero head"
ACROSS = {
    "1d": (lambda: nn.BatchNorm1d(B), (B, B)),
    "2d": (lambda: nn.BatchNorm2d(3, affine=False), (B, 3, 2, 2)),
    "3d": (lambda: nn.BatchNorm3d(B), (B, B, 2, 2, 2)),
    "sync": (lambda: nn.SyncBatchNorm(B), (B, B)),
    "eval": (lambda: nn.BatchNorm1d(B, track_running_stats=False).eval(), (B, B, B)),
    "functional": (lambda: Functional(batch_statistics), (B, B)),
    "last axis": (lambda: Functional(lambda x: batch_statistics(x.T[None])[0].T), (B, B)),
    "halves": (
        lambda: Functional(lambda x: torch.cat([*map(batch_statistics, x.chunk(2))])),
        (B, B),
    ),
    "steps": (
        lambda: Functional(lambda x: torch.stack([*map(batch_statistics, x.unbind(1))], 1)),
        (B, B, B),
    ),
}
WITHIN = {
    "eval": (lambda: nn.BatchNorm1d(B).eval(), (B, B, B)),
    "instance": (lambda: nn.InstanceNorm1d(B, affine=True), (B, B, B)),
    "a call each": (lambda: each_alone(nn.BatchNorm1d(B), True), (B, B, B)),
    "own tokens": (lambda: each_alone(nn.BatchNorm1d(B), False), (B, 5, B)),
    "vmap": (lambda: Functional(torch.vmap(batch_statistics)), (B, 5, B)),
    "folded": (
        lambda: Functional(lambda x: batch_statistics(x.view(1, -1, 8)).view_as(x)),
        (B, 3, 8),
    ),
}
for models, norms in (COUPLED, ACROSS), (INDEPENDENT, WITHIN):
    for (name, norm), setting in itertools.product(norms.items(), SETTINGS):
        models[f"batch norm, {name}, {setting}"] = functools.partial(behind, *norm, setting)


def centred(x):
    return x - x.mean(0)


def centred_after(layer, *inputs):
    m = parts(layer=layer, head=nn.Linear(B, B))
    return m, lambda *inputs: per_row(m.head(centred(m.layer(*inputs)))), *inputs


@coupled
def mean_of_a_layer():
    return centred_after(nn.Linear(B, B), cube())


@coupled
def mean_of_a_layer_with_a_frozen_weight():
    layer = nn.Linear(B, B)
    layer.weight.requires_grad_(False)
    return centred_after(layer, cube())


@coupled
def mean_of_embeddings():
    return centred_after(nn.Embedding(6, B), words())


@coupled
def mean_of_a_grouped_convolution():
    return centred_after(nn.Conv1d(B, B, 1, groups=2), cube())


@coupled
def mean_of_a_product_without_a_rule():
    m = parts(w=torch.randn(B, B))
    return m, lambda x: per_row(centred((m.w @ x.T).T)), torch.randn(B, B)


@coupled
def mean_of_a_broadcast():
    return centred_after(nn.PReLU(), cube())


@coupled
def mean_of_a_layer_without_a_rule():
    return centred_after(nn.EmbeddingBag(6, B), words())


@coupled
def mean_of_an_input_that_requires_grad():
    m = nn.Linear(B, B)
    return m, lambda x: per_row(m(centred(x.requires_grad_()))), cube()


@coupled
def mean_of_packed_tokens():
    m = parts(rnn=bs.nn.GRU(B, B))

    def forward(x):
        output, h = m.rnn(pack_padded_sequence(x, LENGTHS, enforce_sorted=False))
        return per_row(h[0] * output.data.mean(0))

    return m, forward, cube()


@coupled
def context_from_the_batch():
    m = nn.Linear(B, B)
    return m, lambda x: per_row(x * m(x).mean((0, 1))), torch.randn(B, 3, B)


@coupled
def negatives_from_the_batch():
    m = parts(users=nn.Embedding(6, 3), items=nn.Embedding(6, 3))

    def forward(users, items):
        return -(m.users(users) @ m.items(items).T).log_softmax(1).diagonal()

    return m, forward, torch.tensor([0, 3, 3, 1]), torch.tensor([5, 0, 2, 1])


@coupled
def one_active_loss_behind_batch_norm():
    m = nn.Sequential(nn.BatchNorm1d(B), nn.Linear(B, B))
    return m, lambda x, w: w * per_row(m(x)), cube(), torch.eye(B)[0]


@independent
def merged_low_rank_weight():
    m = parts(base=nn.Linear(B, B).requires_grad_(False), a=torch.randn(2, B), b=torch.randn(B, 2))
    return m, lambda x: per_row(F.linear(x, m.base.weight + m.b @ m.a / 2)), cube()


@independent
def standardised_weight():
    m = parts(trained=nn.Linear(B, B), frozen=nn.Linear(3, B).requires_grad_(False))

    def forward(x):
        for layer in m.frozen, m.trained:
            x = F.linear(x, batch_statistics(layer.weight[None])[0], layer.bias)
        return per_row(x)

    return m, forward, torch.randn(B, 3)


@independent
def projected_positions_in_a_buffer():
    m = nn.Linear(3, B)
    m.register_buffer("positions", torch.randn(9, 3))
    return m, lambda x: per_row(x + m(m.positions[:B])), cube()


@independent
def projected_positions_in_an_attribute():
    m = nn.Linear(3, B)
    m.positions = torch.randn(2 * B, 3)
    return m, lambda x: per_row(x + m(m.positions.to(x))), torch.randn(B, 2 * B, B)


@independent
def position_ids_from_outside():
    m = parts(words=nn.Embedding(6, 3), places=nn.Embedding(B, 3))
    return m, lambda w, p: per_row(m.words(w) + m.places(p)[None]), words(), torch.arange(B)


@independent
def learned_queries():
    m = parts(queries=torch.randn(B, B), project=nn.Linear(B, B))
    return m, lambda x: per_row(torch.einsum("btf,qf->btq", x, m.project(m.queries))), cube()


@independent
def relative_positions():
    m = nn.Embedding(2 * B, 1)

    def forward(x):
        places = torch.arange(B, device=x.device)
        return per_row(x + m(places[:, None] - places + B)[..., 0])

    return m, forward, cube()


@independent
def indexed_positions():
    m = parts(table=torch.randn(9, B))
    return m, lambda x: per_row(x + m.table[torch.arange(B, device=x.device)]), cube()


@independent
def dropped_weights():
    m = nn.Linear(B, B)
    return m, lambda x: per_row(F.linear(x, F.dropout(m.weight), m.bias)), cube()


@independent
def weight_decay_in_every_loss():
    m = nn.Linear(B, B)
    return m, lambda x: [loss + m.weight.square().sum() for loss in per_row(m(x))], cube()


@independent
def input_that_requires_grad():
    return on_rows(nn.Linear(B, B), cube().requires_grad_())


@independent
def context_for_every_step():
    m = parts(encoder=nn.Linear(B, B), decoder=nn.Linear(B, B))
    return m, lambda x: per_row(m.decoder(x * m.encoder(x[0])), 1), cube()


@independent
def embedded_times_and_one_that_is_unused():
    m = nn.Linear(1, B)
    return m, lambda x, t: per_row(x + m(t) + 0 * m(2 * t)), cube(), torch.rand(1, 1)


@independent
def gain_for_each_class():
    m = parts(gains=torch.randn(6, 1))
    return m, lambda x, labels: per_row(x * m.gains[labels]), torch.randn(B, B), words()[0]


@independent
def kernels_for_each_sample():
    m = parts(style=nn.Linear(B, 3), kernel=torch.randn(B, 1, 3))

    def forward(x):
        kernels = (m.kernel * m.style(x[:, 0])[:, None, None]).flatten(0, 1)
        return per_row(F.conv1d(x.view(1, B * B, B), kernels, groups=B * B).view(B, -1))

    return m, forward, cube()
