"""The learning check through the models of transformers, which compute their own losses."""

import pytest
import torch

from tests.checks.learning.programs import (
    VOCABULARY,
    Model,
    assert_passes,
    found,
    loader,
    padded_text,
    text,
)

pytestmark = [pytest.mark.real_models, pytest.mark.filterwarnings("ignore")]
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
CAUSAL = {
    "gpt2": {},
    "llama": {"intermediate_size": 64},
    "mixtral": {"intermediate_size": 64, "num_key_value_heads": 2},
    "mamba": {},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32},
}


def build(head, kind, **options):
    import transformers

    config = transformers.AutoConfig.for_model(kind, **SIZES | options)
    return lambda: getattr(transformers, f"AutoModelFor{head}").from_config(config).train()


def model(labels_of, *args, **options):
    def loss(module, tokens, mask=None):
        inputs, labels = labels_of(tokens, mask)
        return module.net(input_ids=inputs, attention_mask=mask, labels=labels).loss

    return Model(loss, build(*args, **options))


def masked(tokens, mask):
    return tokens, tokens.where(mask == 1, -100)


@pytest.mark.parametrize("kind", CAUSAL)
def test_a_causal_model(kind):
    def causes(labels_of, *data):
        return found(
            model(labels_of, "CausalLM", kind, **CAUSAL[kind]), loader(*data), max_steps=20
        )

    assert_passes(model(masked, "CausalLM", kind, **CAUSAL[kind]), loader(*padded_text()))
    twice = causes(lambda t, _: (t[:, :-1], t[:, 1:].contiguous()), text())
    assert twice == [("misaligned_targets", "shifted_twice")]
    assert causes(lambda t, _: (t, t), *padded_text()) == [("padding_in_loss", "counted")]


@pytest.mark.parametrize("is_decoder", [False, True])
def test_bert_as_a_language_model(is_decoder):
    bert = model(masked, "CausalLM", "bert", intermediate_size=64, is_decoder=is_decoder)
    kinds = found(bert, loader(*padded_text()), max_steps=20)
    assert kinds == [("target_leak", "sees_target")] * (not is_decoder)


def test_a_masked_model():
    def hide(tokens, mask):
        is_hidden = torch.rand(tokens.shape) < 0.2
        return tokens.where(~is_hidden, 0), tokens.where(is_hidden, -100)

    assert found(model(hide, "MaskedLM", "bert", intermediate_size=64), loader(text())) == []


def test_an_encoder_and_decoder_that_copy():
    t5 = model(
        masked, "Seq2SeqLM", "t5", d_ff=64, d_kv=16, num_decoder_layers=1, decoder_start_token_id=0
    )
    assert_passes(t5, loader(*padded_text()))
