"""Compare ways to extend GPT-2's learned positions, by loss on long documents.

    python benchmarks/positions.py documents.jsonl --length 2048 --steps 12

Uses the stock model in fp32 with dropout off. Each document is cut to `--length` tokens. The first
`--held_out` long ones are scored, and the rest are fine-tuned on, one a step.
"""

import argparse
import json
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer


def interpolate(rows, count):
    return F.interpolate(rows.T[None], size=count, mode="linear", align_corners=True)[0].T


def stretch_after(kept):
    return lambda rows, count: torch.cat([rows[:kept], interpolate(rows[kept:], count - kept)])


def tile(rows, count):
    return rows[torch.arange(count) % len(rows)]


def hierarchical(rows, count, alpha=0.4):
    basis = (rows - alpha * rows[0]) / (1 - alpha)
    position = torch.arange(count)
    return alpha * basis[position // len(rows)] + (1 - alpha) * basis[position % len(rows)]


def repeat_last(rows, count):
    # The very last row never had a next token to predict in pre-training.
    return rows[torch.arange(count).clamp(max=len(rows) - 2)]


def random_rows(rows, count):
    return torch.cat([rows, 0.02 * torch.randn(count - len(rows), rows.shape[1])])


METHODS = {
    "unextended": None,
    "interpolate": interpolate,
    "stretch_after_16": stretch_after(16),
    "stretch_after_512": stretch_after(512),
    "tile": tile,
    "hierarchical": hierarchical,
    "repeat_last": repeat_last,
    "random": random_rows,
}


def token_losses(model, ids):
    """A model with too few positions reads the document in separate windows."""
    windows = ids[:-1].split(model.config.max_position_embeddings)
    logits = torch.cat([model(window[None], use_cache=False).logits[0] for window in windows])
    return F.cross_entropy(logits, ids[1:], reduction="none")


@torch.no_grad()
def score(model, documents, border):
    losses = torch.stack([token_losses(model, ids) for ids in documents])
    parts = losses[:, :border], losses[:, border:], losses
    return " | ".join(f"{part.mean():.3f}" for part in parts)


def long_documents(path, tokenizer, length):
    texts = [json.loads(line)["text"] for line in path.read_bytes().splitlines()]
    rows = tokenizer(texts, truncation=True, max_length=length).input_ids
    return [torch.tensor(ids) for ids in rows if len(ids) == length]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("documents", type=Path, help="JSON lines with a `text` key")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--held_out", type=int, default=4)
    parser.add_argument("--steps", type=int, default=0)
    parser.add_argument("--learning_rate", type=float, default=1e-4)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    documents = long_documents(args.documents, tokenizer, args.length)
    if len(documents) < args.held_out + args.steps:
        parser.error(f"only {len(documents)} documents have {args.length} tokens")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    documents = [ids.to(device) for ids in documents]
    held_out, training = documents[: args.held_out], documents[args.held_out :][: args.steps]

    print("| Method | Steps | Old positions | New positions | All |\n|---|--:|--:|--:|--:|")
    for name in args.methods:
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).eval()
        rows = model.transformer.wpe.weight.detach()
        if extend := METHODS[name]:
            table = extend(rows, args.length).contiguous()
            model.transformer.wpe = torch.nn.Embedding.from_pretrained(table, freeze=False)
            model.config.max_position_embeddings = args.length
        model.to(device)
        optimizer = torch.optim.AdamW(model.parameters(), args.learning_rate, fused=True)
        for ids in training:
            token_losses(model, ids).mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        print(f"| {name} | {args.steps} | {score(model, held_out, len(rows))} |", flush=True)


if __name__ == "__main__":
    main()
