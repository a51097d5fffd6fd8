"""Every shipped recipe runs for two steps, with a tiny model and tiny data in place of its own."""

import pytest
import yaml

from hfgpt2.settings.shipped import shipped
from tests.support import answers, launch, tasks, tiny

RECIPES = shipped("recipe")


@pytest.mark.parametrize("name", RECIPES)
def test_runs_for_two_steps(name, tokenizer, text_file, tmp_path):
    recipe, model = yaml.safe_load(RECIPES[name].read_text()), tmp_path / "model"
    task, source = recipe.get("task", "clm"), "config_name"
    if task in ("clm", "sft", "dpo"):
        is_neo = "neo" in str(recipe).lower()
        (tiny.gpt_neo if is_neo else tiny.gpt2)().save_pretrained(model)
        tokenizer.save_pretrained(model)
    else:
        tasks.saved(model, "MegatronBertForMaskedLM" if task == "mlm" else "BertForMaskedLM")
    if task == "classification":
        text_file = tasks.write_tsv(tmp_path / "rows.tsv", tasks.rows(30))
    if task == "sft":
        text_file = answers.write(tmp_path / "rows.jsonl", answers.conversations(6))
    if task == "dpo":
        pairs = [{"prompt": f"{n} is", "chosen": " a number", "rejected": " not"} for n in range(6)]
        text_file = answers.write(tmp_path / "pairs.jsonl", pairs)
    if "model_name_or_path" in recipe:
        source = "model_name_or_path"

    is_tiny = "train_tokenizer" in recipe  # It makes a small model of its own.
    words = [
        *("train", "--recipe", name),
        *(() if is_tiny else (f"--{source}", model, "--tokenizer_name", model)),
        *(("--teacher_name_or_path", model) if "teacher_name_or_path" in recipe else ()),
        *("--train_file", text_file, "--validation_file", text_file, "--max_eval_samples", 2),
        *("--block_size", 32, "--max_steps", 2, "--gradient_accumulation_steps", 2),
        *("--per_device_train_batch_size", 1, "--sample_tokens", 0),
    ]
    launch.run(*words, cwd=tmp_path, ranks=2 if "two_nodes" in name else None).ok()
    record = launch.read_json(tmp_path / recipe["output_dir"] / "run.json")
    assert (record["status"], record["steps"]) == ("finished", 2)
    assert record["settings"]["learning_rate"] == recipe["learning_rate"]


@pytest.mark.parametrize("name", RECIPES)
def test_says_how_to_run_it_on_what_and_what_comes_out(name):
    text = RECIPES[name].read_text()
    for part in (f"--recipe {name}", "# Hardware:", "# Result:"):
        assert part in text
