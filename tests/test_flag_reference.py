"""docs/flags.md is written from the code."""

from hfgpt2.compat.trainer_source import DeclaredField
from hfgpt2.settings import train_flags, trainer_help
from hfgpt2.settings.sources import spellings
from scripts import flag_reference


def test_the_page_is_up_to_date():
    is_current = flag_reference.PAGE.read_text(encoding="utf-8") == flag_reference.page()
    assert is_current, "docs/flags.md is stale. Run: python scripts/flag_reference.py"
    assert spellings.TRANSLATIONS.keys() == spellings.TRANSLATED.keys()


def test_a_new_flag_of_transformers_is_accepted_and_leaves_the_page_alone(monkeypatch):
    page, new = flag_reference.page(), DeclaredField("int", 1, "Another release's.")
    fields = dict.fromkeys([*trainer_help.declared_fields(), "brand_new"], new)
    monkeypatch.setattr(trainer_help, "declared_fields", lambda: fields)
    monkeypatch.setattr(train_flags, "_outlined_flags", train_flags._outlined_flags.__wrapped__)
    train_flags.train_usage().screen(["--brand_new", "2"])
    assert flag_reference.page() == page
