"""Models that need a batched backward pass, each with what its warning must say."""

import torch
from torch import nn
from torch.nn import functional as F

from tests.models.parts import B, cube, on_rows, parts, per_row, tagger, words

SLOW = {}
COUPLING = []  # the names of those whose samples are coupled


def slow(message):
    def register(build):
        SLOW[build.__name__] = build, message
        if "coupled" in message:
            COUPLING.append(build.__name__)
        return build

    return register


@slow(r"of w by .* their own module.*no one-sweep rule")
def custom_layer_before_a_recurrence():
    m = tagger()
    m.w = nn.Parameter(torch.randn(B, B, B))
    return m, lambda x: per_row(m.head(m.rnn(F.bilinear(x, x, m.w))[0]), 1), cube()


@slow(r"of w by .* their own module")
def samples_on_the_last_axis():
    m = parts(w=torch.randn(B, B), head=nn.Linear(B, B))
    return m, lambda x: per_row(m.head((m.w @ x.T).T)), torch.randn(B, B)


@slow(r"of bag.weight by .* their own module")
def embedding_bag():
    m = parts(bag=nn.EmbeddingBag(6, B), head=nn.Linear(B, B))
    return m, lambda x: per_row(m.head(m.bag(x))), words()


@slow(r"of 0.weight, 0.bias by .* from the losses.*coupled by batch norm")
def batch_norm_in_training():
    return on_rows(nn.Sequential(nn.Linear(B, B), nn.BatchNorm1d(B), nn.Linear(B, B)), cube())


@slow("coupled")
def contrastive():
    m = parts(left=nn.Linear(B, B), right=nn.Linear(B, B))
    return m, lambda x: -(m.left(x[0]) @ m.right(x[1]).T).log_softmax(1).diagonal(), cube()


@slow("coupled")
def a_loss_for_each_step():
    m = tagger()
    return m, lambda x: per_row(m.head(m.rnn(x)[0]), 0), cube()


@slow("coupled")
def centred_losses():
    m = tagger()

    def forward(x):
        losses = per_row(m.head(m.rnn(x)[0]), 1)
        return losses - losses.mean()

    return m, forward, cube()


@slow("coupled")
def coupling_below_a_recurrence():
    m = tagger()
    return m, lambda x: per_row(m.rnn((y := m.head(x)) + y.roll(1, 1) / 1e6)[0], 1), cube()


@slow("coupled")
def coupling_after_attention():
    m = parts(first=nn.Linear(B, B), attention=nn.MultiheadAttention(B, 2))

    def forward(x):
        y = m.attention(h := m.first(x), h, h, need_weights=False)[0]
        return per_row(y + y.roll(1, 1) / 1e6, 1)

    return m, forward, cube()


@slow("coupled")
def attention_across_the_batch():
    m = nn.MultiheadAttention(B, 2)
    return m, lambda x: per_row(m(x, x, x, need_weights=False)[0]), cube()


@slow("head.weight")
def weight_decay_in_one_loss():
    m = tagger()

    def forward(x):
        first, *others = per_row(m.head(m.rnn(x)[0]), 1)
        return [first + m.head.weight.square().sum(), *others]

    return m, forward, cube()


@slow("rnn.weight_hh_l0")
def gradient_penalty():
    m = tagger()

    def forward(x):
        output = m.head(m.rnn(x.requires_grad_())[0])
        return per_row(torch.autograd.grad(output.sin().sum(), x, create_graph=True)[0], 1)

    return m, forward, cube()


@slow("head.weight")
def hook_on_a_parameter():
    m = tagger()

    def forward(x):  # Moving the model may replace its parameters.
        m.head.weight.register_hook(lambda gradient: gradient.tril())
        return per_row(m.head(m.rnn(x)[0]), 1)

    return m, forward, cube()


@slow("Cdist")
def distances_to_prototypes():
    m = parts(prototypes=torch.randn(B, B))
    return m, lambda x: per_row(torch.cdist(x, m.prototypes)), torch.randn(B, B)
