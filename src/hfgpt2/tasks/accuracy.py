"""Next-token accuracy as an `evaluate` metric that needs no download."""

import datasets
import evaluate


class TokenAccuracy(evaluate.Metric):
    """Takes counts rather than tokens, so that its memory does not grow with the data."""

    def _info(self) -> evaluate.MetricInfo:
        count = datasets.Value("int64")
        return evaluate.MetricInfo(
            description="The share of tokens that were the model's first choice.",
            citation="",
            features=datasets.Features({"correct": count, "targets": count}),
        )

    def _compute(self, correct: list[int], targets: list[int]) -> dict[str, float]:
        return {"accuracy": sum(correct) / sum(targets)}
