from huggingface_hub import ModelCard

from hfgpt2.publishing.card import card_text, write_card
from tests.support.saved import record


def test_the_card_tells_the_run(tmp_path):
    write_card(tmp_path, record(data={"dataset": "Skylion007/openwebtext", "train_tokens": 12345}))
    card = ModelCard.load(tmp_path / "README.md")
    assert card.data.base_model == "openai-community/gpt2"
    assert card.data.datasets == ["Skylion007/openwebtext"]
    for row in [
        "| Loss | 3.5000 | 3.0000 |",
        "| Perplexity |  | 20.09 |",
        "| Train tokens | 12,345 |",
        "| --learning_rate | 5e-05 |",
        "| ZeRO stage | 0 |",
    ]:
        assert row in card.text
    assert "checkpoint, saved before" not in card.text


def test_no_path_token_or_text_gets_in():
    secret = record(base_model="/home/me/model")
    secret["settings"] |= {"hub_token": "hf_secret", "add_tokens": ["Dear"]}
    secret["results"] |= {"sample": "Dear diary"}
    text = card_text(secret)
    assert not any(word in text for word in ("home", "diary", "Dear", "secret", "base_model"))
    assert "from a local model, on local data" in text


def test_it_claims_only_what_is_known():
    text = card_text(record(base_model=None, status="running", steps=40))
    assert "random weights" in text and "at step 40 before the run had finished" in text
    assert "Validation" not in text
    assert "Trained" not in card_text({})


def test_users_text_stays_text():
    text = card_text(record(hardware="a|b\n# <img src=x> [c](d) *e* _f_ `g`"))
    assert r"| Hardware | a\|b \# &lt;img src=x&gt; \[c\](d) \*e\* \_f\_ \`g\` |" in text
