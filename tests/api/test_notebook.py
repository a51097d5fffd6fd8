"""The example, in a real kernel."""

import nbformat
from nbclient import NotebookClient

from tests.support import launch, tiny

INTERRUPTED = """
import os, signal, transformers

class Stop(transformers.TrainerCallback):
    def on_step_end(self, *_, **__):
        os.kill(os.getpid(), signal.SIGINT)  # as Jupyter's button does

hfgpt2.train(model_name_or_path=MODEL, train_data=texts[:9], output_dir="stopped", callbacks=[Stop])
"""


def test_the_example_runs_with_a_bar_and_an_interrupted_cell_saves(model_dir, tmp_path):
    notebook = nbformat.read(tiny.ROOT / "examples" / "fine_tune.ipynb", as_version=4)
    (parameters,) = (cell for cell in notebook.cells if cell.metadata.get("tags"))
    parameters.source += f"\nMODEL, STEPS, BLOCK_SIZE = {str(model_dir)!r}, 3, 32"
    stopped = nbformat.v4.new_code_cell(INTERRUPTED, metadata={"tags": ["raises-exception"]})
    notebook.cells.append(stopped)
    client = NotebookClient(notebook, timeout=launch.TIMEOUT_SECONDS)
    client.execute(cwd=tmp_path, env=launch.command_environment())

    (training,) = (cell for cell in notebook.cells if "run = hfgpt2.train" in cell.source)
    (bar,) = (each.data["text/html"] for each in training.outputs if "data" in each)
    assert "<progress value='3' max='3'" in bar
    text = "".join(each.get("text", "") for each in training.outputs)
    assert "step 3: loss" in text and "validation loss: " in text
    assert stopped.outputs[-1].ename == "KeyboardInterrupt"
    assert (tmp_path / "stopped" / "checkpoint-1" / "manifest.json").exists()
