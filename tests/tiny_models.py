"""transformers models and a tokenizer, made from configurations so that tests need no network."""

import pytest

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

VOCABULARY = 256
CONTEXT = 96
_COMMON = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": None}


def llama(family="Llama", **options):
    """Or another family that takes the same sizes."""
    config = getattr(transformers, f"{family}Config")(
        hidden_size=64,
        intermediate_size=160,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=CONTEXT,
        **_COMMON,
        **options,
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def gpt2():
    config = transformers.GPT2Config(n_embd=64, n_layer=2, n_head=4, n_positions=CONTEXT, **_COMMON)
    return transformers.GPT2LMHeadModel(config).eval()


def falcon():
    config = transformers.FalconConfig(hidden_size=64, num_hidden_layers=2, num_attention_heads=4, **_COMMON)
    return transformers.FalconForCausalLM(config).eval()


def t5_encoder():
    config = transformers.T5Config(
        d_model=64, d_kv=16, d_ff=128, num_layers=2, num_heads=4, vocab_size=VOCABULARY
    )
    return transformers.T5EncoderModel(config).eval()


def byte_tokenizer(chat_template=None):
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {symbol: index for index, symbol in enumerate(sorted(byte_level.alphabet()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=chat_template)
