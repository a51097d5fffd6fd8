import csv
import io

import torch

from hfgpt2.inference.classification import write_predictions


def test_predictions_survive_a_spreadsheet():
    labels = ['"so', 'a "b"\tc', "=1+1", "-2+3", "@x", "+A1", "-1", "+0.5", "-", "++", "a,b"]
    write_predictions(
        file := io.StringIO(), torch.eye(len(labels)), labels, with_probabilities=True
    )
    rows = list(csv.reader(io.StringIO(file.getvalue()), delimiter="\t", strict=True))
    cells = ['"so', 'a "b" c', "'=1+1", "'-2+3", "'@x", "'+A1", *labels[6:]]
    assert [label for label, _ in rows] == ["label", *cells]
