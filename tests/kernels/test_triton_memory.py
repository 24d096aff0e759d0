"""What the interpreter's values cannot show: races, stray accesses, and offsets that overflow.

It runs one program at a time and has no threads, so its loads, stores and barriers are watched.
"""

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves

from tests.modes import MODES
from tests.oracle import make_layer

pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.usefixtures("backend"),
    pytest.mark.parametrize("backend", ["triton"], indirect=True),
]


class Watch:
    """Checks each access of a launch, on the assumption that any thread may make it."""

    def __init__(self, arguments):
        tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
        self.spans = [(t.data_ptr(), t.data_ptr() + t.nbytes) for t in tensors]
        self.scratch = next((t for t in arguments if isinstance(t, torch.Tensor)), torch.empty(0))
        self.read_by_others, self.written_by_others = set(), set()
        self.read, self.written = set(), set()
        self.meet()

    def meet(self):
        self.just_read, self.just_written = set(), set()

    def next_program(self):
        self.read_by_others |= self.read
        self.written_by_others |= self.written
        self.read, self.written = set(), set()
        self.meet()

    def access(self, pointers, mask, writes):
        listed = pointers.data[mask.data].tolist()
        if not (addresses := set(listed)):
            return
        assert any(a <= min(addresses) and max(addresses) < b for a, b in self.spans), "stray"
        assert not addresses & self.written_by_others, "programs share memory"
        assert not addresses & self.just_written, "no barrier after a write"
        if writes:
            assert len(addresses) == len(listed), "written twice"
            assert not addresses & self.read_by_others, "programs share memory"
            assert not addresses & self.just_read, "no barrier before a write"
        elif 0 <= min(addresses) - self.scratch.data_ptr() < self.scratch.nbytes:
            assert addresses <= self.written, "scratch was never written"
        (self.written if writes else self.read).update(addresses)
        (self.just_written if writes else self.just_read).update(addresses)


@pytest.fixture
def watches(backend, monkeypatch):
    from triton.runtime.interpreter import interpreter_builder

    from backsweep.kernels.triton import _runtime

    made = []

    def before(owner, name, observe):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *call: (observe(*call), original(*call))[1])

    before(_runtime, "run", lambda launch: made.append(Watch(launch.arguments)))
    observers = {
        "set_grid_idx": lambda *_: made[-1].next_program(),
        "create_barrier": lambda: made[-1].meet(),
        "create_masked_load": lambda pointers, mask, *_: made[-1].access(pointers, mask, False),
        "create_masked_store": lambda pointers, _, mask, *__: made[-1].access(pointers, mask, True),
    }
    for name, observe in observers.items():
        before(interpreter_builder, name, observe)
    return made


def second_derivative(cell, hidden, packed=False, batch=17):
    options = {"proj_size": hidden - 2} if cell == "projected" else {}
    layer, lengths = make_layer(cell, 2, hidden, **options), torch.randint(1, 4, (batch,))

    def f(x, w):
        given = pack_padded_sequence(x, lengths, enforce_sorted=False) if packed else x
        masks = {} if packed else {"lengths": lengths, "reset": x[..., 0] > 1}
        y = torch.func.functional_call(layer, {"weight_hh_l0": w}, (given,), masks)[0]
        return y.data if packed else y

    x = torch.randn(3, batch, 2, dtype=torch.float64)
    MODES["double_backward"](f, x, layer.weight_hh_l0.detach())


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("hidden", [5, 20])
@pytest.mark.parametrize("cell", ["tanh", "gru", "projected"])
def test_every_access_is_in_bounds_and_free_of_races(cell, hidden, packed, watches):
    second_derivative(cell, hidden, packed)
    assert len(watches) == 4
    assert all(watch.written and watch.written_by_others for watch in watches)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("cell", ["gru", "projected"])
@pytest.mark.parametrize("kind", ["stepwise"], indirect=True)
def test_so_is_every_access_of_a_single_step(cell, packed, kind, watches):
    second_derivative(cell, 131, packed, batch=3)
    assert len(watches) > 4
    assert all(watch.written_by_others for watch in watches)


def test_missing_barrier_would_be_noticed(kind, watches, monkeypatch):
    monkeypatch.setattr("triton.runtime.interpreter.interpreter_builder.create_barrier", list)
    with pytest.raises(Exception, match="no barrier"):
        second_derivative("gru", 5)


def test_offsets_beyond_32_bits():
    from tests.kernels.addresses import last_token_offsets

    steps, batch, width = 2**30 - 1, 2, 4096
    tokens = steps * batch
    expected = [(group + 1) * tokens - batch + row for group in range(4) for row in range(batch)]
    assert last_token_offsets(steps, batch, width) == [width * token for token in expected]
