from hfgpt2.inference.generation import Generator
from hfgpt2.inference.stock_engine import StockEngine
from hfgpt2.settings.commands.generation import SamplingSettings
from tests.support import tiny
from tests.support.corpora import encode


def test_only_the_end_of_a_long_prompt_is_tokenized(tokenizer, monkeypatch):
    monkeypatch.setattr("hfgpt2.data.read.long_texts._SHORT_CHARACTERS", 1000)
    model, prompt, sizes = tiny.gpt2(), tiny.prose(40_000), []
    generator = Generator(StockEngine(model, batch_size=1), model, tokenizer, SamplingSettings())
    real = generator.encoder.reference
    generator.encoder.reference = lambda text: sizes.append(len(text)) or real(text)
    assert generator.start(prompt).window == encode(tokenizer, prompt)[-48:]
    assert max(sizes) < 10_000
