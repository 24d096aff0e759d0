"""Streams, graphs and synchronisation. What they rely on is tested on any device."""

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

import backsweep as bs
from backsweep.kernels import _transfer
from backsweep.nn._inputs import _lengths
from tests.oracle import assert_matches, flatten, gradients, loop, make_layer, sequence


def step(run, layer, x, **masks):
    """Return results and gradients, ordinary and batched."""
    results, leaves = run(x, **masks), [x, *layer.parameters()]
    rows = torch.stack([results[1].detach(), results[1].detach().cos()])
    batched = torch.autograd.grad(results[1], x, rows, retain_graph=True, is_grads_batched=True)
    return [*(result.detach() for result in results), *batched, *gradients(results, leaves)]


def steps_of(layer):
    def ours(x, **masks):
        return step(lambda x, **masks: flatten(layer(x, **masks)), layer, x, **masks)

    def oracle(x, **masks):
        return step(lambda x, **masks: loop(layer, x, **masks), layer, x, **masks)

    return ours, oracle


@pytest.mark.cuda_only
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("hidden", [5, 40])
def test_cuda_graph_replays_on_new_values(hidden, masked, backend, device):
    layer, x = make_layer("lstm", 2, hidden, device=device), sequence(device, 6, 3)
    masks = {"lengths": torch.tensor([6, 2, 4], device=device), "reset": x[..., 0] > 0}
    masks, (ours, oracle) = masks if masked else {}, steps_of(layer)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        ours(x, **masks)
    with torch.cuda.graph(graph, stream=stream):
        actual = ours(x, **masks)
    with torch.no_grad():
        for tensor in x, layer.weight_hh_l0, *masks.values():
            tensor.copy_(tensor.flip(0))
    graph.replay()
    assert_matches(actual, oracle(x, **masks))


@pytest.mark.cuda_only
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("layout", ["padded", "lengths", "reset", "packed"])
def test_host_never_waits(layout, backend, device):
    layer, x = make_layer("lstm", 2, 5, device=device), sequence(device, 6, 3)
    masks = {"lengths": {"lengths": [6, 2, 4]}, "reset": {"reset": x[..., 0] > 0}}.get(layout, {})

    def run(x):
        return flatten(
            layer(pack_padded_sequence(x, [6, 4, 2]) if layout == "packed" else x, **masks)
        )

    def both_routes():
        results = run(x)
        first = torch.autograd.grad(results[0].sum(), layer.weight_hh_l0, create_graph=True)
        return gradients([*results, *first], layer.parameters())

    expected = both_routes()
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = both_routes()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_matches(actual, expected)


@pytest.mark.cuda_only
def test_work_goes_to_the_current_stream(backend, device):
    layer, values = make_layer("gru", 2, 5, device=device), sequence(device, 6, 3)
    (ours, oracle), x, stream = steps_of(layer), torch.zeros_like(values), torch.cuda.Stream()
    ours(values)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)  # A kernel on another stream would start first, and see zeros.
        actual = ours(x.copy_(values.detach()).requires_grad_())
    torch.cuda.synchronize()
    assert_matches(actual, oracle(values))


@pytest.mark.cuda_only
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_gpu_that_is_not_the_current_one(backend):
    ours, oracle = steps_of(make_layer("lstm", 2, 5, device="cuda:1"))
    x = sequence("cuda:1", 6, 3)
    assert_matches(ours(x), oracle(x))


@pytest.mark.cuda_only
def test_default_is_cudnn(device):
    x = torch.randn(6, 3, 2, device=device)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True
    ) as profile:
        bs.nn.LSTM(2, 5, device=device).eval()(x)[0].sum().backward()
    names = {event.name for event in profile.events()}
    assert {"aten::_cudnn_rnn", "aten::_cudnn_rnn_backward"} <= names
    assert not any(name.startswith("backsweep::") for name in names)


@pytest.mark.parametrize("capturing", [False, True])
def test_starts_of_packed_steps(capturing, monkeypatch, device):
    monkeypatch.setattr(_transfer, "is_capturing", lambda _: capturing)
    starts = _transfer.step_starts(torch.tensor([5, 5, 3, 1, 1, 0]), device)
    assert (starts.device, starts.dtype) == (device, torch.int64)
    assert starts.tolist() == [0, 5, 10, 13, 14, 15, 15]


@pytest.mark.cpu_only
def test_lengths_while_a_graph_is_captured(monkeypatch, device):
    monkeypatch.setattr(_lengths, "is_capturing", lambda _: True)
    layer, x, lengths = make_layer("gru", 2, 3), sequence(device, 4, 2), torch.tensor([4, 0])
    assert_matches(flatten(layer(x, lengths=lengths)), loop(layer, x, lengths=lengths))
    with pytest.raises(RuntimeError, match="lengths must be from 0"):
        layer(x, lengths=lengths + 1)
    with pytest.raises(ValueError, match="a CUDA graph cannot read"):
        _lengths.sequence_mask(lengths, 4, torch.device("cuda"))
