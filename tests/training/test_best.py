"""The best model survives small checkpoints, a move and a limit on checkpoints."""

import shutil

import pytest

from tests.support import families, launch, runs, tiny

EVALUATED = ("--do_eval", "--eval_steps", 3, "--max_eval_samples", 4)


@pytest.mark.parametrize(
    "more", [(), ("--deepspeed", "zero2"), ("--deepspeed", "zero3", "--precision", "bf16")]
)
def test_the_best_model_is_kept_from_small_checkpoints(model_dir, text_file, tmp_path, more):
    # Asking for the highest loss makes the first evaluation the best.
    best = ("--load_best_model_at_end", "--greater_is_better", "--save_only_model")
    words = runs.flags(model_dir, text_file, tmp_path, *EVALUATED, *best, *more)
    launch.run(
        *words, "--save_steps", 2, "--save_total_limit", 1, "--sample_tokens", 2, ranks=2
    ).ok()
    assert sorted(p.name for p in tmp_path.glob("checkpoint-*")) == [
        "checkpoint-10",
        "checkpoint-3",
    ]
    assert not list(tmp_path.glob("checkpoint-*/optimizer*"))
    assert runs.same_weights(tmp_path, tmp_path / "checkpoint-3")
    assert not runs.same_weights(tmp_path, tmp_path / "checkpoint-10")
    results = launch.read_json(tmp_path / "all_results.json")
    assert results["eval_loss"] == runs.history(tmp_path, "eval_loss")[1]


def test_one_checkpoint_carries_the_best_weights_until_the_validation_data_changes(
    model_dir, text_file, tmp_path
):
    def run(out, *more):
        best = ("--load_best_model_at_end", "--greater_is_better", "--validation_file", text_file)
        words = runs.flags(model_dir, text_file, tmp_path / out, *EVALUATED, *best, *more)
        return launch.run(*words).ok()

    run("whole", "--save_steps", 4)
    resume = ("--resume_from_checkpoint", shutil.move(tmp_path / "whole/checkpoint-8", tmp_path))
    run("moved", *resume)
    assert runs.same_weights(tmp_path / "moved", tmp_path / "whole" / "checkpoint-3")

    (tmp_path / "other.txt").write_text(tiny.prose(9000)[5000:])
    done = run("other", *resume, "--validation_file", tmp_path / "other.txt")
    assert "earlier scores no longer count" in done.stderr
    assert runs.same_weights(tmp_path / "other", tmp_path / "other" / "checkpoint-9")


def test_a_beaten_best_goes_unless_it_was_due_anyway(model_dir, text_file, tmp_path):
    more = ("--load_best_model_at_end", "--save_steps", 6)
    launch.run(*runs.flags(model_dir, text_file, tmp_path, *EVALUATED, *more)).ok()
    losses = runs.history(tmp_path, "eval_loss")
    assert losses == sorted(losses, reverse=True)
    assert {path.name for path in tmp_path.glob("checkpoint-*")} == {
        "checkpoint-6",
        "checkpoint-10",
    }


def test_a_head_with_another_name_in_files_resumes_and_is_kept(tokenizer, text_file, tmp_path):
    model, whole, resumed = (tmp_path / name for name in ("model", "whole", "resumed"))
    families.build("neox").save_pretrained(model)
    tokenizer.save_pretrained(model)
    more = (*EVALUATED, "--load_best_model_at_end", "--greater_is_better", "--save_total_limit", 0)
    launch.run(*runs.flags(model, text_file, whole, *more)).ok()
    assert runs.weights(whole).keys() == runs.weights(model).keys()
    assert runs.same_weights(whole, whole / "checkpoint-3")
    shutil.copytree(whole / "checkpoint-3", resumed / "checkpoint-3")
    assert "Resuming" in launch.run(*runs.flags(model, text_file, resumed, *more)).ok().stderr
    assert runs.same_weights(whole / "checkpoint-10", resumed / "checkpoint-10")
