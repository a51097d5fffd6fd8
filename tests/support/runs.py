"""Short training runs, and the plain PyTorch loop that they are checked against."""

import json
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.core_model_loading import revert_weight_conversion

from hfgpt2.storage.shards import ShardReader
from tests.support import launch

STEPS, GLOBAL_BATCH, BLOCK, RATE, DECAY, CLIP = 10, 4, 32, 1e-3, 0.1, 0.5
# Adam's usual epsilon would blow rounding noise in near-zero gradients up to whole steps.
EPSILON = 1e-6


def flags(model, text, out, *more):
    """The run that `plain_loop` repeats. A later flag beats an earlier one."""
    return [
        *("train", "--model_name_or_path", model, "--train_file", text, "--output_dir", out),
        *("--max_steps", STEPS, "--block_size", BLOCK, "--learning_rate", RATE),
        *("--weight_decay", DECAY, "--max_grad_norm", CLIP, "--adam_epsilon", EPSILON),
        *("--per_device_train_batch_size", GLOBAL_BATCH, "--precision", "fp32"),
        *("--do_train", "--logging_steps", 1, "--sample_tokens", 0),
        *more,
    ]


@dataclass
class Trajectory:
    losses: list
    norms: list
    weights: dict


def history(out, key):
    log = launch.read_json(out / "trainer_state.json")["log_history"]
    return [entry[key] for entry in log if key in entry]


def weights(folder):
    return dict(ShardReader(folder, "model"))


def trajectory(out):
    return Trajectory(history(out, "loss"), history(out, "grad_norm"), weights(out))


def same_weights(one, other):
    one, other = weights(one), weights(other)
    return one.keys() == other.keys() and all(torch.equal(one[k], other[k]) for k in one)


def write_json(path, value):
    path.write_text(json.dumps(value))
    return path


@cache
def plain_loop(model_dir, text_file, *, blocks=None, smoothing=0.0, decay_all=False, update=None):
    """The stock model on whole global batches, in the text's own order. `update(model, rate)`
    comes before AdamW, which leaves alone the weights whose gradients it has taken away."""
    model = AutoModelForCausalLM.from_pretrained(model_dir, attn_implementation="eager").train()
    ids = AutoTokenizer.from_pretrained(model_dir)(text_file.read_text(), verbose=False).input_ids
    rows = torch.tensor(ids[: len(ids) // BLOCK * BLOCK]).view(-1, BLOCK)[:blocks]
    batches = rows.split(GLOBAL_BATCH)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": DECAY},
        {
            "params": [p for p in model.parameters() if p.dim() == 1],
            "weight_decay": DECAY * decay_all,
        },
    ]
    optimizer = torch.optim.AdamW(groups, eps=EPSILON)
    losses, norms = [], []
    for step in range(STEPS):
        batch = batches[step % len(batches)]
        logits = model(batch).logits[:, :-1].flatten(0, 1)
        loss = F.cross_entropy(logits, batch[:, 1:].flatten(), label_smoothing=smoothing)
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP).item())
        losses.append(loss.item())
        for group in optimizer.param_groups:
            group["lr"] = RATE * (1 - step / STEPS)
        if update:
            update(model, RATE * (1 - step / STEPS))
        optimizer.step()
        optimizer.zero_grad()
    final = {name: p.detach() for name, p in model.named_parameters()}
    return Trajectory(losses, norms, revert_weight_conversion(model, final))  # as it would save


def assert_follows(actual, expected, initial_weights):
    for what in ("losses", "norms"):
        got, wanted = (torch.tensor(getattr(side, what)) for side in (actual, expected))
        torch.testing.assert_close(
            got, wanted, atol=1e-4, rtol=0, msg=lambda m, w=what: f"{w}: {m}"
        )
    assert actual.weights.keys() == expected.weights.keys()
    for name, wanted in expected.weights.items():
        change = (wanted - initial_weights[name]).norm()
        assert (actual.weights[name] - wanted).norm() <= 0.01 * change, name


def assert_follows_plain_loop(out, model, text, **options):
    expected = plain_loop(model, text, **options)
    assert max(expected.norms) > CLIP, "clipping must take part"
    assert_follows(trajectory(out), expected, weights(model))
