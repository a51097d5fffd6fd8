import inspect

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerFast,
)
from transformers.integrations import deepspeed

from hfgpt2.compat.model_init import is_remote_tokenizer
from tests.support import tiny


def test_the_private_initializer_is_where_it_was():
    assert list(inspect.signature(PreTrainedModel._init_weights).parameters) == ["self", "module"]


def test_transformers_still_initializes_and_casts_differently_under_zero3():
    assert "get_rank() == 0" in inspect.getsource(deepspeed.initialize_weights_zero3)
    contexts = inspect.getsource(PreTrainedModel.get_init_context)
    assert "zero.Init(config_dict_or_path=deepspeed_config())" in contexts
    assert "_hf_deepspeed_config_weak_ref" in inspect.getsource(deepspeed.deepspeed_config)


def test_from_config_still_hands_its_hub_options_on_to_the_model():
    source = inspect.getsource(AutoModelForCausalLM.from_config)
    assert "get_class_from_dynamic_module(class_ref, repo_id, **kwargs)" in source
    assert "hub_kwargs" not in source


def test_transformers_still_opens_a_whole_checkpoint_at_once_under_zero3():
    assert "merged_state_dict.update(" in inspect.getsource(PreTrainedModel._load_pretrained_model)


def test_tokenizers_still_mark_their_own_code_only_privately():
    class Own(PreTrainedTokenizerFast):
        pass

    assert not hasattr(Own, "is_remote_code")
    assert "tokenizer_class.register_for_auto_class()" in inspect.getsource(AutoTokenizer)
    tokenizer = Own(tokenizer_object=tiny.tokenizer().backend_tokenizer)
    assert not is_remote_tokenizer(tokenizer)
    Own.register_for_auto_class()
    assert is_remote_tokenizer(tokenizer)
