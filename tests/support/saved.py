"""Folders as a training run leaves them, without the training."""

from hfgpt2.models.weights.saving import save_model
from hfgpt2.storage import atomic, manifest
from tests.support import tiny


def record(**changes):
    return {
        "version": 1,
        "status": "finished",
        "libraries": {"torch": "2.13.0"},
        "settings": {"learning_rate": 5e-5, "train_file": "/home/me/diary.txt", "prompt": "Dear"},
        "base_model": "openai-community/gpt2",
        "data": {"train_tokens": 12345, "dataset": None, "files": {"/home/me/diary.txt": 5}},
        "hardware": "2 CPU cores",
        "world_size": 2,
        "global_batch": 16,
        "zero_stage": 0,
        "precision": "fp32",
        "results": {"eval_loss": 3.0, "perplexity": 20.086, "initial_eval_loss": 3.5},
    } | changes


def model(mark=0):
    made = tiny.gpt2()
    made.transformer.ln_f.bias.data.fill_(mark)
    return made


def model_folder(folder, mark=0, status="finished"):
    made = model(mark)
    save_model(
        folder,
        made.named_parameters(),
        config=made.config,
        generation_config=made.generation_config,
        tokenizer=tiny.tokenizer(),
    )
    atomic.write_json(folder / "run.json", record(status=status))
    return folder


def checkpoint(output_dir, step):
    """Its model is `model(step)`."""
    folder = model_folder(output_dir / f"checkpoint-{step}", step, "running")
    (folder / "optimizer.safetensors").write_bytes(b"moments" * step)
    atomic.write_json(folder / "run_state.json", {"step": step})
    manifest.seal(folder)
    return folder
