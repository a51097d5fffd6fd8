"""The built-in metrics against their reference implementations, and `evaluate`'s own."""

import json
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from statistics import fmean
from threading import Thread

import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st

from hfgpt2.errors import UserError
from hfgpt2.inference.metrics import Metrics

WORDS = ["the", "The", "cat", "sat,", "on", "a-mat", "20", "x_y", "!", "\n"]
SENTENCES = st.lists(st.sampled_from(WORDS), max_size=12).map(" ".join)
ROWS = st.lists(st.tuples(SENTENCES, st.lists(SENTENCES, min_size=1, max_size=3)), min_size=1)
METRIC = """
import datasets
import evaluate
import numpy
from datasets import List, Value

class Lengths(evaluate.Metric):
    def _info(self):
        features = datasets.Features(predictions=Value("string"), references={references})
        return evaluate.MetricInfo(description="", citation="", features=features)

    def _compute(self, predictions, references):
        return {{"mean": numpy.float32(len("".join(predictions))), "last": references[-1]}}
"""


def figures(name, answers, references):
    return Metrics([name], references, trust_remote_code=False).figures(answers)


def metric_folder(parent, name, references):
    (folder := parent / name).mkdir()
    (folder / f"{name}.py").write_text(METRIC.format(references=references))
    return str(folder)


@pytest.fixture(scope="module")
def googles():
    scorers = pytest.importorskip("rouge_score.rouge_scorer")
    return scorers.RougeScorer(["rouge1", "rouge2", "rougeL"])


@given(ROWS)
def test_rouge_is_googles(googles, rows):
    scores = [googles.score_multi(references, answer) for answer, references in rows]
    expected = {name: fmean(score[name].fmeasure for score in scores) for name in scores[0]}
    assert figures("rouge", *zip(*rows, strict=True)) == pytest.approx(expected)


def test_bleu_is_the_figure_in_sacrebleus_manual_with_any_number_of_references():
    answers = ["The dog bit the man.", "It wasn't surprising.", "The man had just bitten him."]
    references = [
        ["The dog bit the man.", "The dog had bit the man."],
        ["It was not unexpected.", "No one was surprised."],
        ["The man bit him first.", "The man had bitten the dog."],
    ]
    assert figures("bleu", answers, references)["bleu"] == pytest.approx(48.53, abs=0.005)
    del references[0][0]
    found = figures("BLEU", answers, references)
    assert found["bleu"] == pytest.approx(29.44, abs=0.005)
    assert found["bleu_signature"].startswith("nrefs:var|case:mixed|eff:no|tok:13a")


def test_other_scripts_are_scored_too():
    answer, reference = "今天天气很好啊", "今天天气不好啊"
    expected = sacrebleu.corpus_bleu([answer], [[reference]], tokenize="zh").score
    assert figures("bleu", [answer], [[reference]])["bleu"] == expected > 30
    assert figures("rouge", [answer], [[reference]])["rouge1"] == pytest.approx(6 / 7)
    assert figures("rouge", ["Кот спит"], [["кот ест"]])["rouge1"] == 0.5
    assert figures("rouge", ["हिन्दी भाषा"], [["हिन्दी किताब"]])["rouge1"] == 0.5


def test_an_exact_match_is_with_any_reference_and_minds_case():
    references = [["no", " 42\n"], ["Yes"], ["a b"], ["ab"]]
    assert figures("exact_match", ["42 ", "yes", "a b", "a"], references) == {"exact_match": 0.5}


def test_an_evaluate_metric_gets_references_in_the_form_that_it_declares(tmp_path):
    several = metric_folder(tmp_path, "several", 'List(Value("string"))')
    found = json.loads(json.dumps(figures(several, ["abc", " d"], [["x"], ["y", "z"]])))
    assert found == {"several_mean": 4, "several_last": ["y", "z"]}
    single = metric_folder(tmp_path, "single", 'Value("string")')
    assert figures(single, ["abc"], [["x"]]) == {"single_mean": 3, "single_last": "x"}
    with pytest.raises(UserError, match="takes one reference for each prompt"):
        Metrics([single], [["x", "y"]], trust_remote_code=False)


def test_a_metric_that_cannot_work_is_refused_before_any_answer(tmp_path):
    for name, phrase in [
        (metric_folder(tmp_path, "numbers", 'Value("int32")'), "Name a metric that compares texts"),
        (metric_folder(tmp_path, "broken", "absent"), "cannot load it .name 'absent'"),
        ("someone/metric", "--trust_remote_code"),
    ]:
        with pytest.raises(UserError, match=phrase):
            Metrics([name], [["x"]], trust_remote_code=False)


def test_an_evaluate_metric_comes_by_name_from_the_hub(tmp_path, monkeypatch):
    metric_folder(tmp_path, "by_name", 'Value("string")')
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}/by_name/{{name}}"
        monkeypatch.setattr("evaluate.config.HUB_EVALUATE_URL", url)
        try:
            assert figures("by_name", ["abc"], [["x"]])["by_name_mean"] == 3
            with pytest.raises(UserError, match=r"cannot load it.*Did you mean bleu\?"):
                figures("blue", ["abc"], [["x"]])
        finally:
            server.shutdown()
