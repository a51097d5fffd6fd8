"""Train one case as nanoGPT would: nano.py CASE INPUTS OUTPUT.

It is a bare loop over a model of PyTorch's own layers, with the exact GELU and a vocabulary padded
to a multiple of 64. The weights are random, since only the time counts.
"""

import peer
import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float):
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.join = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        wide = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), *wide, nn.Dropout(dropout))

    def forward(self, x):
        thirds = self.project(x).unflatten(-1, (-1, x.shape[-1] // self.heads)).transpose(1, 2)
        seen = F.scaled_dot_product_attention(*thirds.chunk(3, 1), None, self.dropout, True)
        x = x + self.join(seen.transpose(1, 2).reshape(x.shape))
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self, shape: dict, dropout: float):
        super().__init__()
        width, vocabulary = shape["width"], shape["vocabulary"] + -shape["vocabulary"] % 64
        self.words = nn.Parameter(0.02 * torch.randn(vocabulary, width))
        self.places = nn.Parameter(0.02 * torch.randn(shape["positions"], width))
        blocks = (Block(width, shape["heads"], dropout) for _ in range(shape["layers"]))
        self.trunk = nn.Sequential(nn.Dropout(dropout), *blocks, nn.LayerNorm(width))

    def forward(self, ids):
        hidden = self.trunk(F.embedding(ids, self.words) + self.places[: ids.shape[1]])
        return F.cross_entropy(F.linear(hidden, self.words).flatten(0, 1), ids.roll(-1).flatten())


def main() -> None:
    case, inputs, output = peer.arguments()
    device = "cuda" if peer.CUDA else "cpu"
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(case["precision"])
    model = Model(case["shape"], case["dropout"]).to(device)
    loss_of = torch.compile(model) if case["side"].endswith("_compiled") else model
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
    scaler = torch.GradScaler(device, enabled=dtype == torch.float16)
    ids = torch.from_numpy(peer.read_ids(case, inputs)).to(device)
    meter = peer.Meter()
    for step in ids.view(-1, case["accumulation"], case["batch"], case["length"]):
        meter.on_step_begin()
        for batch in step:
            with torch.autocast(device, dtype, enabled=dtype is not None):
                loss = loss_of(batch) / len(step)
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        meter.on_step_end()
    meter.on_train_end()
    meter.write(output)


if __name__ == "__main__":
    main()
