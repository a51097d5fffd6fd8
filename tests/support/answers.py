"""Rows of prompts and answers, and a plain loop's view of them."""

import json
import random

import torch

WORDS = ["the", "in", "a", "is", "or", "of"]


def _text(draw, most):
    return " ".join(draw.choices(WORDS, k=draw.randint(1, most)))


def completions(count):
    """Each prompt stands in two rows, which are far apart."""
    draw = random.Random(0)
    return [
        {"prompt": f"{at % (count // 2)} is:", "completion": " " + _text(draw, 9)}
        for at in range(count)
    ]


def messages(exchanges):
    roles = ("user", "assistant")
    return [
        {"role": r, "content": c} for pair in exchanges for r, c in zip(roles, pair, strict=True)
    ]


def conversations(count):
    draw = random.Random(0)
    return [
        {"messages": messages([(str(at), _text(draw, 3))] * draw.randint(1, 2))}
        for at in range(count)
    ]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def fed(tokenizer, chat):
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def padded_batch(tokenizer, rows):
    """A row a line, by Transformers alone. A chat's template must have generation marks."""
    lines = []
    for row in rows:
        if "messages" in row:
            chat = tokenizer.apply_chat_template(row["messages"], return_assistant_tokens_mask=True)
            ids, mask = chat["input_ids"], chat["assistant_masks"]
        else:
            prompt, answer = tokenizer([row["prompt"], row["completion"]])["input_ids"]
            ids = [*prompt, *answer, tokenizer.eos_token_id]
            mask = [at >= len(prompt) for at in range(len(ids))]
        lines.append((torch.tensor(ids), torch.tensor(mask).bool()))
    ids, mask = (torch.nn.utils.rnn.pad_sequence(part, True) for part in zip(*lines, strict=True))
    # Given no count, GPT-2's own loss is the mean over the targets.
    return {"input_ids": ids, "labels": ids.masked_fill(~mask, -100)}
