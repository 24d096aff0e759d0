"""Models whose per-sample gradients take one sweep."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import backsweep as bs
from tests.models.parts import LENGTHS, B, cube, on_rows, parts, per_row, tagger, words

FAST = {}


def fast(build):
    FAST[build.__name__] = build
    return build


@fast
def perceptron():
    return on_rows(
        nn.Sequential(nn.Linear(3, 9), nn.ReLU(True), nn.Linear(9, 1)), torch.randn(B, 3)
    )


@fast
def wide_layer_with_short_sequences():
    return on_rows(nn.Sequential(nn.Linear(30, 40), nn.Tanh()), torch.randn(B, 2, 30))


@fast
def time_first():
    m = tagger()
    return m, lambda x: per_row(m.head(m.rnn(x)[0]), 1), cube()


@fast
def batch_first():
    m = tagger(batch_first=True)
    return m, lambda x: per_row(m.head(m.rnn(x)[0])), cube()


@fast
def flattened():
    m = tagger()
    return m, lambda x: per_row(m.head(m.rnn(x)[0].flatten(0, 1)).view(B, B, B), 1), cube()


@fast
def shuffled_losses():
    m = tagger()
    return m, lambda x: per_row(m.head(m.rnn(x)[0]), 1)[[2, 0, 3, 1]], cube()


@fast
def some_of_the_losses():
    m = tagger()
    return m, lambda x: per_row(m.head(m.rnn(x)[0]), 1)[1:], cube()


@fast
def two_rows_a_sample():
    m = tagger()
    return m, lambda x: per_row(m.head(m.rnn(x)[0]), 1).view(2, 2).prod(1), cube()


@fast
def list_of_losses():
    m = tagger()
    return m, lambda x: [y.sin().sum() for y in m.head(m.rnn(x)[0]).unbind(1)], cube()


@fast
def a_call_for_each_sample():
    m = tagger()
    return m, lambda x: [m.head(m.rnn(x[i, : i + 1])[0]).sin().sum() for i in range(B)], cube()


@fast
def last_step():
    m = tagger()
    return m, lambda x: per_row(m.head(m.rnn(x)[0])[-1]), torch.randn(9, B, B)


@fast
def a_loss_of_zero_weight():
    m = tagger()
    weights = torch.tensor([1.0, 0, 1e-9, 3])
    return m, lambda x, w: w * per_row(m.head(m.rnn(x)[0]), 1), cube(), weights


@fast
def packed():
    m = tagger(num_layers=2)

    def forward(x):
        out, (h, c) = m.rnn(pack_padded_sequence(x, LENGTHS, enforce_sorted=False))
        tags, _ = pad_packed_sequence(out._replace(data=m.head(out.data)))
        return per_row(tags, 1) + per_row(m.head(h[-1] * c[0]))

    return m, forward, cube()


@fast
def masked_tokens():
    m = tagger()

    def forward(x, lengths):
        live = torch.arange(B, device=x.device).unsqueeze(1) < lengths
        losses = per_row(m.head(m.rnn(x, lengths=lengths)[0][live]))
        return losses.new_zeros(B).index_add(0, live.nonzero()[:, 1], losses)

    return m, forward, cube(), torch.tensor([2, 0, 4, 1])


@fast
def language_model_with_tied_weights():
    m = parts(
        table=nn.Embedding(6, B, padding_idx=0),
        rnn=bs.nn.GRU(B, B, num_layers=2, dropout=0.3),
        head=nn.Linear(B, 6),
    )
    m.head.weight = m.table.weight

    def forward(x, y):
        logits = m.head(F.dropout(m.rnn(m.table(x))[0], 0.2))
        return F.cross_entropy(logits.permute(1, 2, 0), y.T, reduction="none").mean(1)

    return m, forward, words(), words()


@fast
def embedding_options():
    m = parts(
        scaled=nn.Embedding(6, 3, scale_grad_by_freq=True),
        padded=nn.Embedding(60, 3, padding_idx=-59),
        twice=nn.Embedding(6, 3),
    )
    return (
        m,
        lambda x: per_row(m.scaled(x) * m.padded(x.int()) + m.twice(x) * m.twice(5 - x)),
        words(),
    )


@fast
def sparse_embedding():
    return on_rows(nn.Embedding(60, 3, sparse=True, padding_idx=-59), words())


@fast
def layers_called_twice():
    m = tagger()

    def forward(x):
        out, state = m.rnn(m.head(x))
        return per_row(m.head(m.rnn(out[:3], state)[0]), 1)

    return m, forward, cube()


@fast
def learned_initial_state():
    m = parts(rnn=bs.nn.LSTM(B, B, 2), h=torch.randn(2, B), c=torch.randn(2, 1, B))
    return m, lambda x: per_row(m.rnn(x, (m.h.tanh(), m.c.repeat(1, B, 1)))[0], 1), cube()


@fast
def frozen_and_unused():
    m = parts(
        first=nn.Linear(B, B), rnn=bs.nn.GRU(B, B), head=nn.Linear(B, B), idle=nn.Linear(2, 2)
    )
    m.rnn.requires_grad_(False)
    m.head.weight.requires_grad_(False)
    return m, lambda x: per_row(m.head(m.rnn(m.first(x))[0]), 1), cube()


@fast
def unrolled_cell():
    cell = nn.GRUCell(B, B)

    def forward(x):
        h = None
        for step in x:
            h = cell(step, h)
        return per_row(h)

    return cell, forward, cube()


@fast
def unrolled_lstm_cells():
    m = parts(ours=bs.nn.LSTMCell(B, B), theirs=nn.LSTMCell(B, B))

    def forward(x):
        state = None
        for step in x[:2]:
            state = m.theirs(step, m.ours(step, state))
        return per_row(state[1])

    return m, forward, cube()


@fast
def convolutions():
    layers = [
        nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=1, groups=2),
        nn.GroupNorm(3, 6),
        nn.Tanh(),
        nn.ConvTranspose2d(6, 4, 2, stride=2, output_padding=1, groups=2, bias=False),
        nn.BatchNorm2d(4).eval(),
        nn.PReLU(4),
        nn.Flatten(2),
        nn.Conv1d(4, 3, 3, dilation=2, padding="same", padding_mode="circular"),
        nn.InstanceNorm1d(3),
        nn.Unflatten(2, (7, 1, -1)),
        nn.Conv3d(3, 2, (2, 1, 2)),
    ]
    layers[4].running_mean.normal_()
    layers[4].running_var.uniform_(0.5, 2)
    return on_rows(nn.Sequential(*layers), torch.randn(B, 4, 5, 4))


@fast
def convolution_of_frames():
    m = parts(conv=nn.Conv1d(2, 2, 2), rnn=bs.nn.RNN(B, B))
    return m, lambda x: per_row(m.rnn(m.conv(x).view(B, B, B))[0], 1), torch.randn(B * B, 2, 3)


@fast
def normalisations():
    layers = nn.LayerNorm(B), nn.LayerNorm((B, B), bias=False), nn.RMSNorm(B), nn.GroupNorm(2, B)
    flat = nn.Flatten(), nn.BatchNorm1d(B * B).eval(), nn.GroupNorm(2, B * B)
    return on_rows(nn.Sequential(*layers, *flat), cube())


@fast
def batch_norm_first():
    return on_rows(nn.Sequential(nn.BatchNorm1d(B), nn.Linear(B, B)), cube())


@fast
def bare_parameters():
    m = parts(
        scale=torch.randn(()), shift=torch.randn(B, 1), token=torch.randn(B), w=torch.randn(B, B)
    )

    def forward(x):
        x = torch.where(x > 1, m.token, torch.addcmul(m.shift, x, m.token))
        x = torch.sub(x @ m.w, m.shift, alpha=2) / (2 + m.scale.exp())
        return per_row(torch.addmm(m.token, x[:, 0], m.w.T, beta=0.5, alpha=3)) + m.scale**2

    return m, forward, cube()


@fast
def parametrised_weights():
    m = tagger()
    parametrizations.weight_norm(m.rnn, "weight_hh_l0")
    parametrizations.spectral_norm(m.head).eval()
    return m, lambda x: per_row(m.head(m.rnn(x)[0]), 1), cube()


@fast
def transformer_with_positions():
    layer = nn.TransformerEncoderLayer(B, 2, 5, dropout=0.1, batch_first=True)
    m = parts(table=nn.Embedding(6, B), places=nn.Embedding(9, B), layer=layer)

    def forward(x):
        return per_row(m.layer(m.table(x) + m.places(torch.arange(B, device=x.device))))

    return m, forward, words()


@fast
def cross_attention():
    m = parts(attention=nn.MultiheadAttention(B, 2), rnn=bs.nn.GRU(B, B))
    return m, lambda x: per_row(m.attention(m.rnn(x)[0], x, x)[0], 1), cube()


@fast
def fused_attention():
    m = parts(first=nn.Linear(B, B), attention=nn.MultiheadAttention(B, 2), mix=nn.Linear(B, B))

    def forward(x):
        h = m.first(x)
        h = (h + m.attention(h, h, h, need_weights=False)[0]).transpose(0, 1)
        q, k = m.mix(h).unsqueeze(1), h.tanh().unsqueeze(1)
        h = F.scaled_dot_product_attention(q, k, x.transpose(0, 1).unsqueeze(1), is_causal=True)
        return per_row(F.scaled_dot_product_attention(h, h, h))

    return m, forward, cube()


@fast
def checkpointed_attention():
    m = nn.TransformerEncoderLayer(B, 2, 5, dropout=0.0, batch_first=True)
    return m, lambda x: per_row(checkpoint(m, x, use_reentrant=False)), cube()


@fast
def checkpointed():
    m = tagger(num_layers=2, dropout=0.5)
    return (
        m,
        lambda x: per_row(checkpoint(lambda: m.head(m.rnn(x)[0]), use_reentrant=False), 1),
        cube(),
    )


@fast
def one_sample():
    m = tagger()
    return m, lambda x: per_row(m.head(m.rnn(x)[0]), 1), torch.randn(B, 1, B)


@fast
def many_samples():
    m = tagger()
    return m, lambda x: per_row(m.head(m.rnn(x)[0]), 1), torch.randn(2, 131, B)
