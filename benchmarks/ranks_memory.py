"""Peak resident memory of each rank in a short run, for docs/performance.md.

    python benchmarks/ranks_memory.py --ranks 2 "--deepspeed zero1" "--deepspeed zero3"

Each quoted argument is one run, and its flags are added to those below. The weights are random, in
float32 safetensors, so nothing is downloaded. The peak includes loading, and saving the result.
"""

import argparse
import os
import shlex
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

FLAGS = """
    --do_train --max_steps 2 --block_size 128 --per_device_train_batch_size 1 --precision fp32
    --save_strategy no --sample_tokens 0"""


def write_inputs(folder: Path, shape: str) -> None:
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    from hfgpt2.models.configs import stored_config
    from hfgpt2.models.weights.loading import weight_stream
    from hfgpt2.models.weights.saving import save_model
    from hfgpt2.settings.model import ModelSettings

    text, end = "\n".join(topics.values())[:50_000], "<|endoftext|>"
    (folder / "text.txt").write_text(text, encoding="utf-8")
    learner = ByteLevelBPETokenizer()
    learner.train_from_iterator([text], 1000, show_progress=False, special_tokens=[end])
    learner.save(str(folder / "tokenizer.json"))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), eos_token=end
    )
    settings = ModelSettings(config_name=shape)
    config = stored_config(settings)
    weights = weight_stream(settings, config)
    save_model(
        folder / "model", weights, config=config, generation_config=None, tokenizer=tokenizer
    )


def peaks_gib(folder: Path, ranks: int, flags: list[str]) -> list[float]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": ranks}
    with tempfile.TemporaryDirectory(dir=folder) as output:
        command = [sys.executable, "-m", "hfgpt2", "train", *FLAGS.split(), "--output_dir", output]
        command += ["--model_name_or_path", folder / "model", "--train_file", folder / "text.txt"]
        running = {}
        for rank in range(ranks):
            place = group | {"RANK": rank, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": ranks}
            environment = os.environ | {name: str(value) for name, value in place.items()}
            process = subprocess.Popen([*command, *flags], env=environment, stdout=sys.stderr)
            running[process.pid] = rank, process
        peaks = [0.0] * ranks
        while running:
            pid, status, usage = os.wait4(-1, 0)
            peaks[running.pop(pid)[0]] = usage.ru_maxrss / 2**20
            if status:
                for _, process in running.values():
                    process.kill()
                sys.exit(f"The run with {shlex.join(flags)} failed.")
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", help="the flags of each run, quoted")
    parser.add_argument("--shape", default="gpt2", help="a config, as for --config_name")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--write_inputs", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.write_inputs:
        return write_inputs(given.write_inputs, given.shape)
    with tempfile.TemporaryDirectory() as folder:
        # In a process of its own, since a child's peak starts from its parent's.
        writer = [sys.executable, __file__, "--shape", given.shape, "--write_inputs", folder]
        subprocess.run(writer, check=True)
        print("| Flags | Peak GiB of each rank |\n|---|--:|")
        for run in given.runs:
            peaks = peaks_gib(Path(folder), given.ranks, shlex.split(run))
            print(f"| `{run}` | {', '.join(f'{peak:.2f}' for peak in peaks)} |", flush=True)


if __name__ == "__main__":
    main()
