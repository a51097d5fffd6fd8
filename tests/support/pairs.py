"""Pairs of answers, and a plain loop's view of them."""

import copy
import random
from types import SimpleNamespace

import torch
import torch.nn.functional as F

from tests.support import answers


def rows(count):
    draw = random.Random(0)

    def answer(first):
        return " ".join(["", first, *draw.choices(answers.WORDS, k=draw.randint(0, 6))])

    return [
        {"prompt": f"{at} is:", "chosen": answer("the"), "rejected": answer("or")}
        for at in range(count)
    ]


def log_probs(model, tokenizer, pairs):
    """[pairs, 2], from one call of the stock model for each answer."""
    sums = []
    for pair in pairs:
        for side in ("chosen", "rejected"):
            row = {"prompt": pair["prompt"], "completion": pair[side]}
            batch = answers.padded_batch(tokenizer, [row])
            logits = model(batch["input_ids"]).logits[0, :-1]
            sums.append(-F.cross_entropy(logits, batch["labels"][0, 1:], reduction="sum"))
    return torch.stack(sums).view(-1, 2)


class PlainDpo:
    """A stock model whose loss is DPO's, against a second model, with dropout off."""

    def __init__(self, stock, tokenizer, beta, reference=None):
        self.stock, self.tokenizer, self.beta = stock.eval(), tokenizer, beta
        self.reference = (reference or copy.deepcopy(stock)).eval().requires_grad_(False)
        self.parameters, self.named_parameters = stock.parameters, stock.named_parameters

    def train(self):
        return self

    def __call__(self, pairs):
        own, start = (log_probs(m, self.tokenizer, pairs) for m in (self.stock, self.reference))
        chosen, rejected = (self.beta * (own - start)).T
        loss = -F.logsigmoid(chosen - rejected).mean()
        return SimpleNamespace(loss=loss, chosen=chosen, rejected=rejected)
