"""`torch.export` and `torch.jit.trace` give programs that need no backsweep, or say why not."""

import io
import subprocess
import sys

import pytest
import torch
from torch.export import Dim, export
from torch.nn.utils.rnn import PackedSequence

import backsweep as bs
from tests.exporting import BATCH, EXAMPLE, SIZES, STEPS, Calls, Case, Flat, cell_case
from tests.oracle import assert_matches, gradients, make_layer, sequence
from tests.torchscript import HAS_TORCHSCRIPT, needs_torchscript

CASES = [
    Case("lstm", "rows", num_layers=2, bidirectional=True, batch_first=True),
    Case("gru", "one row", bias=False),
    Case("relu", "no axis"),
    Case("tanh", "no axis", batched=False),
    Case("projected"),
]
PADDED = Case("lstm", "rows", lengths=True, bidirectional=True)
EXPORTERS = {"export": export} | ({"trace": torch.jit.trace} if HAS_TORCHSCRIPT else {})


def exported(case, device, steps=STEPS, **options):
    model = case.model(device, torch.float64)
    inputs = case.inputs(model, *EXAMPLE)
    program = export(model, inputs, dynamic_shapes=case.dynamic_shapes(steps), **options)
    assert not [node for node in program.graph.nodes if "backsweep" in str(node.target)]
    return model, program


def assert_serves(program, case, model, sizes=SIZES):
    for size in sizes:
        inputs = case.inputs(model, *size)
        with torch.no_grad():
            assert_matches(list(program(*inputs)), case.expected(model, *inputs))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("case", [*CASES, Case("gru", lengths=True, batched=False)], ids=str)
def test_length_and_batch_are_dynamic(case, device):
    model, program = exported(case, device)
    assert_serves(program.module(), case, model)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_fixed_length_gives_torchs_operator(case, device):
    model, program = exported(case, device, steps=None)
    assert f"aten.{model.layer.mode.lower()}.input" in str(program.graph)
    assert_serves(program.module(), case, model, [(4, 5), (4, 1)])


@pytest.mark.quick_cases(1)
@pytest.mark.filterwarnings("ignore:torch.compile is ignored")  # by torch's own scan
@pytest.mark.parametrize("steps", [STEPS, None], ids=["dynamic", "fixed"])
def test_strict(steps, device):
    case = Case("gru", "rows")
    model, program = exported(case, device, steps, strict=True)
    assert_serves(program.module(), case, model, SIZES if steps else [(4, 5)])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The given buffer is not writable")  # by torch 2.11's loader
def test_lengths_are_an_input_of_the_saved_program(device):
    (model, program), file = exported(PADDED, device), io.BytesIO()
    torch.export.save(program, file)
    loaded = torch.export.load(file).module()
    assert_serves(loaded, PADDED, model)
    if device.type == "cpu":  # On a GPU, the failure would end the context.
        with torch.no_grad(), pytest.raises(RuntimeError, match="lengths must be from 0"):
            loaded(*PADDED.inputs(model, 3, 2)[:2], torch.tensor([4, 1]))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("lengths", [False, True])
def test_program_has_the_gradients(lengths, device):
    case = Case("gru", "no axis", lengths)
    model, program = exported(case, device, STEPS if lengths else None)
    module, inputs = program.module(), case.inputs(model, 4, 5)
    leaves = [inputs[0].requires_grad_(), inputs[1][0].requires_grad_()]
    expected = gradients(case.expected(model, *inputs), [*leaves, *model.parameters()])
    assert_matches(gradients(module(*inputs), [*leaves, *module.parameters()]), expected)


@pytest.mark.slow
def test_chain_of_layers_on_one_stream(device):
    first, second = (
        make_layer(c, 3, 3, 2, batch_first=True, device=device) for c in ("lstm", "gru")
    )
    model = Calls(torch.nn.ModuleList([first, second]), lambda both, x: both[1](both[0](x)[0]))
    example, x = (torch.randn(1, n, 3, dtype=torch.float64, device=device) for n in (4, 7))
    with torch.no_grad():
        assert_matches(export(model, (example,), dynamic_shapes=[{1: STEPS}]).module()(x), model(x))


def test_dropout_acts_between_layers_in_train_mode_only(device):
    layer, x = make_layer("gru", 2, 3, 2, dropout=1.0, device=device), sequence(device, 4, 2)
    for training in True, False:
        assert_matches(export(layer.train(training), (x,)).module()(x), layer(x))


@pytest.mark.cpu_only
def test_16_bit_layer_computes_in_float32():
    layer, x = bs.nn.GRU(2, 3).bfloat16(), torch.randn(9, 2, 2).bfloat16()
    results = export(layer, (x,)).module()(x)
    expected = [result.bfloat16() for result in bs.revert(layer).float()(x.float())]
    torch.testing.assert_close(list(results), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "rows"), [("LSTM", None), ("GRU", [1]), ("RNN", [])])
def test_cells(kind, rows, device):
    cell = getattr(bs.nn, f"{kind}Cell")(2, 3, device=device, dtype=torch.float64)
    problem, shapes = cell_case(cell, rows)
    program = export(cell, problem(2)[0], dynamic_shapes=shapes).module()
    for inputs, expected in map(problem, [5, 3, 1]):
        assert_matches(program(*inputs), expected)


def test_recurrence_is_unrolled_and_refuses_a_dynamic_length(device):
    model = Flat(bs.nn.Recurrence(bs.nn.GRUCell(2, 3, device=device, dtype=torch.float64)))
    example = sequence(device, 4, 2), [], torch.tensor([4, 1])
    program = export(model, example, dynamic_shapes=({1: BATCH}, [], {0: BATCH}))
    inputs = sequence(device, 4, 3), [], torch.tensor([0, 4, 2])
    assert_matches(program.module()(*inputs), model(*inputs))
    assert "backsweep" not in str(program.graph)
    with pytest.raises(RuntimeError, match="steps cannot be dynamic"):
        export(model, example, dynamic_shapes=({0: Dim.AUTO}, [], None))


@needs_torchscript
@pytest.mark.parametrize("case", CASES, ids=str)
def test_trace(case, device):
    model = case.model(device, torch.float64)
    given = 2 if case.state else 1  # An empty list cannot be traced.
    program = torch.jit.trace(model, case.inputs(model, *EXAMPLE)[:given])
    assert_serves(lambda *inputs: program(*inputs[:given]), case, model)


REFUSED = {
    "reset= cannot": lambda layer, x: layer(x, reset=x[..., 0] > 0),
    "lengths is not a tensor": lambda layer, x: layer(x, lengths=[4, 2]),
    "solve cannot": lambda _, x: (bs.ode.solve(lambda t, u: -u, x, (0, 1)).u_final, x),
    "PackedSequence cannot": lambda layer, x: layer(PackedSequence(x[0], torch.tensor([2]))),
}


@pytest.mark.filterwarnings("ignore:torch.tensor results are registered as constants")
@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("message", REFUSED)
def test_what_would_be_frozen_is_refused(message, exporter, device):
    model = Calls(make_layer("gru", 2, 3, device=device), REFUSED[message])
    with pytest.raises(RuntimeError, match=message):
        EXPORTERS[exporter](model, (sequence(device, 4, 2),))


@pytest.mark.parametrize(
    "tracer", [torch.fx.symbolic_trace, *([torch.jit.script] if HAS_TORCHSCRIPT else [])]
)
def test_other_tracers_are_refused_with_the_remedy(tracer, device):
    with pytest.raises(RuntimeError, match="revert"):
        tracer(torch.nn.Sequential(make_layer("gru", 2, 3, device=device)))


@needs_torchscript
def test_trace_refuses_lengths(device):
    model = PADDED.model(device, torch.float64)
    with pytest.raises(RuntimeError, match=r"lengths= cannot be traced.*torch\.export"):
        torch.jit.trace(model, PADDED.inputs(model, *EXAMPLE))


def test_arguments_are_still_checked(device):
    layer, x = make_layer("gru", 2, 3, device=device), sequence(device, 4, 2)
    with pytest.raises(ValueError, match="hx has shape"):
        export(layer, (x, x.new_zeros(1, 5, 3)))


@pytest.mark.slow
@pytest.mark.cpu_only
def test_import_and_a_call_load_no_exporter():
    code = (
        "import sys, torch, backsweep as bs\n"
        "with bs.backend('reference'): bs.nn.GRU(2, 3)(torch.ones(4, 2))\n"
        "print({'onnx', 'onnxscript', 'torch.onnx', 'torch._dynamo'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
