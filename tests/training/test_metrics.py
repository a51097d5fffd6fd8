import pytest

from hfgpt2.tasks.classification.labels import label_metrics
from hfgpt2.training.reporting.results import print_results

LABELS = ["a", "b\x1b[2J", "never predicted", "absent"]
CELLS = [3, 1, 0, 0, 2, 2, 0, 0, 1, 1, 0, 0, 0, 0, 0, 0]


def test_f1_is_the_mean_over_the_labels_that_occur():
    metrics = label_metrics(5.0, CELLS, LABELS)
    assert (metrics["eval_loss"], metrics["eval_accuracy"]) == (0.5, 0.5)
    assert metrics["eval_f1"] == pytest.approx((0.6 + 0.5 + 0) / 3)
    assert metrics["eval_confusion_matrix"]["never predicted"] == {"a": 1, LABELS[1]: 1}


def test_the_matrix_is_printed_with_true_labels_down(capsys):
    print_results(label_metrics(5.0, CELLS, LABELS) | {"peak_memory_bytes": 0}, as_json=False)
    printed = capsys.readouterr().out
    assert "a 3 1 0 0 4 50.0% 75.0% 60.0%" in " ".join(printed.split())
    assert "\x1b" not in printed
