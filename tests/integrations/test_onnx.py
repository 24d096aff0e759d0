"""ONNX export gives native recurrent nodes, which onnxruntime runs at other sizes."""

import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn.utils.rnn import PackedSequence

import backsweep as bs
from tests.exporting import BATCH, EXAMPLE, SIZES, STEPS, Calls, Case, cell_case
from tests.manual import run_page

pytestmark = [
    pytest.mark.cpu_only,
    # The exporter's remarks on naming axes, when two inputs share one or an input is an empty list.
    pytest.mark.filterwarnings("ignore:# The axis name", "ignore:.*axes will not be renamed"),
]
legacy = pytest.mark.filterwarnings(
    "ignore:You are using the legacy TorchScript-based",
    "ignore:Exporting a model to ONNX with a batch_size other than 1",
)

KINDS = {"lstm": "LSTM", "gru": "GRU", "tanh": "RNN", "relu": "RNN"}
STACKS = [Case(cell, "rows", num_layers=2, bidirectional=True, batch_first=True) for cell in KINDS]
PLAIN = [
    *STACKS,
    Case("lstm"),
    Case("lstm", "no axis", bias=False),
    Case("gru", "one row", num_layers=2, bias=False),
    Case("relu", "no axis", batched=False),
    Case("gru", batched=False, bidirectional=True),
]
PADDED = [
    *(case._replace(lengths=True) for case in STACKS),
    Case("lstm", lengths=True),
    Case("tanh", "no axis", lengths=True, bias=False),
    Case("gru", "no axis", lengths=True, batched=False),
]


def leaves(nested):
    return [nested] if torch.is_tensor(nested) else [t for part in nested for t in leaves(part)]


def runner(path):
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run(*inputs):
        pairs = zip(session.get_inputs(), leaves(inputs), strict=True)
        results = session.run(None, {slot.name: tensor.numpy() for slot, tensor in pairs})
        return [torch.from_numpy(result) for result in results]

    return run


def assert_native_and_right(path, case, model):
    nodes = [node.op_type for node in onnx.load(path).graph.node]
    assert nodes.count(KINDS[case.cell]) == case.num_layers
    run = runner(path)
    for size in SIZES:
        inputs = case.inputs(model, *size)
        results, expected = run(*inputs), [t.float() for t in case.expected(model, *inputs)]
        torch.testing.assert_close(results, expected)
        assert not results[0][expected[0] == 0].any()


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "model.onnx")


@pytest.mark.parametrize("case", PLAIN + PADDED, ids=str)
def test_default_exporter(case, path, device):
    model = case.model(device, torch.float32)
    torch.onnx.export(
        model, case.inputs(model, *EXAMPLE), path, dynamic_shapes=case.dynamic_shapes()
    )
    assert_native_and_right(path, case, model)


@legacy
@pytest.mark.parametrize("case", PLAIN, ids=str)
def test_legacy_exporter(case, path, device):
    model = case.model(device, torch.float32)
    inputs = case.inputs(model, *EXAMPLE)
    names = ["x", "h", "c"][: len(leaves(inputs))]
    axes = {name: {1: "batch"} for name in names if case.state == "rows"}
    axes["x"] = {0: "first", 1: "second"} if case.batched else {0: "steps"}
    torch.onnx.export(model, inputs, path, dynamo=False, input_names=names, dynamic_axes=axes)
    assert_native_and_right(path, case, model)


def test_runtime_checks_lengths(path, device):
    case = Case("gru", lengths=True)
    model = case.model(device, torch.float32)
    x, _, lengths = case.inputs(model, *EXAMPLE)
    torch.onnx.export(model, (x, [], lengths), path)
    run = runner(path)
    assert not any(result.any() for result in run(x, torch.tensor([0, 0])))
    for wrong in [5, 1], [-1, 1]:
        with pytest.raises(Exception, match="sequence_lens"):
            run(x, torch.tensor(wrong))


@pytest.mark.parametrize(("kind", "rows"), [("LSTM", None), ("GRU", [1]), ("RNN", [])])
def test_cells(kind, rows, path):
    cell = getattr(bs.nn, f"{kind}Cell")(2, 3).eval()
    problem, shapes = cell_case(cell, rows)
    torch.onnx.export(cell, problem(2)[0], path, dynamic_shapes=shapes)
    for inputs, expected in map(problem, [5, 3, 1]):
        torch.testing.assert_close(runner(path)(*inputs), leaves(expected))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(9, 64), nn.Linear(64, 2)
        self.encoder = nn.GRU(64, 64, batch_first=True)
        self.decoder = nn.LSTM(64, 64, batch_first=True)

    def forward(self, words):
        y, h = self.encoder(self.table(words))
        return self.head(self.decoder(y, (h, h))[0])


def test_converted_model_exported_with_one_row(path):
    model, words = Tagger().eval(), torch.randint(9, (5, 7))
    expected, shapes = model(words), ({0: BATCH, 1: STEPS},)
    torch.onnx.export(bs.convert(model), (words[:1, :4].clone(),), path, dynamic_shapes=shapes)
    torch.testing.assert_close(runner(path)(words), [expected])


REFUSED = {
    "reset= cannot": lambda: Calls(bs.nn.GRU(2, 3), lambda f, x: f(x, reset=x[..., 0] > 0)),
    "lengths is not a tensor": lambda: Calls(bs.nn.GRU(2, 3), lambda f, x: f(x, lengths=[4, 2])),
    "PackedSequence cannot": lambda: Calls(
        bs.nn.GRU(2, 3), lambda f, x: f(PackedSequence(x[0], torch.tensor([2])))
    ),
    "proj_size cannot": lambda: bs.nn.LSTM(2, 3, proj_size=2),
    "Stateful cannot": lambda: bs.nn.Stateful(bs.nn.GRU(2, 3)),
    "steps cannot be dynamic": lambda: bs.nn.Recurrence(bs.nn.GRUCell(2, 3)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_has_no_exact_form_is_refused(message, path):
    model, shapes = REFUSED[message]().eval(), ({0: Dim.AUTO},)
    with pytest.raises(torch.onnx.OnnxExporterError, match=message):
        torch.onnx.export(model, (torch.randn(4, 2, 2),), path, dynamic_shapes=shapes)


@legacy
def test_legacy_exporter_refuses_a_projection(path):
    model = Calls(bs.nn.LSTM(2, 3, proj_size=2), lambda layer, x: layer(x))
    with pytest.raises(RuntimeError, match="proj_size cannot"):
        torch.onnx.export(model, torch.randn(4, 2, 2), path, dynamo=False)


def test_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page("export.md")
    assert "LSTM" in [node.op_type for node in onnx.load("tagger.onnx").graph.node]
