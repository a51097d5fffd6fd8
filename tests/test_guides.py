"""The shell commands of the guides, and of the README's chat route, run as they are written.

A folder with a Hub model's name wins over the Hub, so tiny models stand in without any change to a
command. Only the runs are made shorter.
"""

import re
import shlex
import shutil

import pytest
import yaml

from hfgpt2.settings.shipped import shipped
from tests.support import answers, families, launch, tiny

GUIDES = tiny.ROOT / "docs" / "guides"
# Guides that share a folder, since the second goes on with the files of the first.
ROUTES = [("fine-tune", "fit"), ("chat", "ship"), ("pre-train",)]
_COMMAND = re.compile(r"^.*<<'END'\n(?:.*\n)*?END$|^.+$", re.M)


def commands(text):
    blocks = re.findall(r"^```sh\n(.*?)^```$", text, re.M | re.S)
    return _COMMAND.findall("".join(blocks).replace("\\\n", ""))


def shortened(words):
    """A longer run stays longer."""
    if "--max_steps" in words:
        steps = int(words[words.index("--max_steps") + 1])
    else:
        recipe = shipped("recipe")[words[words.index("--recipe") + 1]]
        steps = yaml.safe_load(recipe.read_text())["max_steps"]
    return [*words, "--max_steps", 1 + steps // 100, "--warmup_steps", 1, "--max_eval_samples", 2]


def follow(text, folder):
    found = commands(text)
    assert any(command.startswith("hfgpt2 ") for command in found)
    for command in found:
        program = command.split()[0]
        if program == "hfgpt2":
            words = shlex.split(command, comments=True)[1:]
            launch.run(*(shortened(words) if words[0] == "train" else words), cwd=folder).ok()
        elif not program.startswith("llama-"):
            run_in_shell(command, folder)
        elif shutil.which(program):
            # Random weights would never end an answer, and llama.cpp aborts on their broken UTF-8.
            run_in_shell(f"""{command} --threads 1 --grammar 'root ::= "ok"'""", folder)


def run_in_shell(command, folder):
    launch.run_command("bash", "-c", f"exec </dev/null\n{command}", cwd=folder).ok()


@pytest.fixture
def folder(tmp_path):
    """What a reader has at hand: the models on the Hub, and the data that the guides name."""
    tokenizer = tiny.tokenizer()
    for name in ("gpt2", "distilgpt2"):
        tiny.gpt2(n_positions=256).save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)
    smollm = tmp_path / "HuggingFaceTB" / "SmolLM2-135M-Instruct"
    families.build("llama", intermediate_size=64, max_position_embeddings=256).save_pretrained(
        smollm
    )
    tokenizer.chat_template = shipped("chat_template")["plain"].read_text()
    tokenizer.save_pretrained(smollm)

    text = tiny.prose(60_000)
    (tmp_path / "shakespeare.txt").write_text("\n".join(text.split()[:4000]), encoding="utf-8")
    answers.write(tmp_path / "openwebtext.jsonl", [{"text": part} for part in text.split("\n\n")])
    answers.write(tmp_path / "coffee.jsonl", answers.conversations(4))
    return tmp_path


def test_the_readmes_route_from_a_chat_file(folder):
    sections = (tiny.ROOT / "README.md").read_text().split("\n## ")
    (route,) = (section for section in sections if section.startswith("From a chat file"))
    follow(route, folder)
    assert list(folder.glob("*/model.gguf"))


@pytest.mark.parametrize("names", ROUTES, ids="-".join)
def test_the_guides(names, folder):
    for name in names:
        follow((GUIDES / f"{name}.md").read_text(), folder)


def test_every_guide_is_followed():
    assert {page.stem for page in GUIDES.glob("*.md")} == {n for names in ROUTES for n in names}
