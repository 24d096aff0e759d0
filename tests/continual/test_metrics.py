import pytest
import torch
from torch import nn

from backsweep.continual import AccuracyMatrix, accuracy

ROWS = [[0.8, 0.3, 0.1], [0.9, 0.7, 0.4], [0.5, 0.6, 1.0]]


def test_metrics():
    matrix = AccuracyMatrix(ROWS[:2], baseline=[0.0, 0.1, 0.1])
    assert matrix.average_accuracy() == pytest.approx(0.8)
    assert matrix.forgetting() == pytest.approx(-0.1)
    matrix.append(torch.tensor(ROWS[2], dtype=torch.float64))
    assert matrix.values.tolist() == ROWS
    assert matrix.average_accuracy() == pytest.approx(0.7)
    assert matrix.forgetting() == pytest.approx((0.4 + 0.1) / 2)
    assert matrix.backward_transfer() == pytest.approx((-0.3 - 0.1) / 2)
    assert matrix.forward_transfer() == pytest.approx((0.2 + 0.3) / 2)


def test_rows_without_the_tasks_to_come():
    matrix = AccuracyMatrix([[0.8]], baseline=[0.1] * 3)
    assert matrix.forgetting() == matrix.backward_transfer() == matrix.forward_transfer() == 0
    matrix.append([0.5, 0.9])
    assert matrix.forgetting() == pytest.approx(0.3)
    for bad in matrix, AccuracyMatrix(ROWS):
        with pytest.raises(ValueError, match="baseline="):
            bad.forward_transfer()
    with pytest.raises(ValueError, match="first 3 tasks"):
        matrix.append([0.5, 0.9])
    with pytest.raises(ValueError, match="empty"):
        AccuracyMatrix().average_accuracy()


def test_plot(tmp_path):
    pytest.importorskip("matplotlib")
    figure = AccuracyMatrix([[0.8], [0.5, 0.9]]).plot()
    figure.savefig(tmp_path / "matrix.png")
    labels = {text.get_position(): text.get_text() for text in figure.axes[0].texts}
    assert labels == {(1, 1): "0.80", (1, 2): "0.50", (2, 2): "0.90"}


def test_accuracy_counts_labels_and_not_batches_or_padding(device):
    logits = torch.eye(3, device=device)
    loader = [(logits[None], torch.tensor([[0, 2, -100]])), (logits, torch.tensor([0, 1, 2]))]
    model = nn.Dropout(1.0)
    assert accuracy(model, loader, class_dim=-1) == 4 / 5
    assert model.training
    assert (
        accuracy(model, [(torch.tensor([[2.0], [-1.0], [1.0]]), torch.tensor([1, 0, 0]))]) == 2 / 3
    )
