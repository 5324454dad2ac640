"""Tiny random models with experts, against transformers, where PyTorch is installed."""

import copy
import json

import numpy as np
import pytest
import transformers

import loopjax

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.interpreted

SIZES = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "max_position_embeddings": 32}
SIZES |= {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
MODELS = {
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 12},
    "qwen3_moe:other": {
        **{"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 20},
        **{"norm_topk_prob": True, "head_dim": 10, "tie_word_embeddings": True},
    },
    "olmoe": {"num_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 12},
    "olmoe:other": {
        **{"num_experts": 9, "num_experts_per_tok": 1, "intermediate_size": 8},
        **{"num_key_value_heads": 4, "attention_bias": True},
    },
}
TOKENS = np.random.default_rng(0).integers(0, 40, (3, 20))


@pytest.fixture(scope="module", params=MODELS)
def saved(request, tmp_path_factory):
    kind, folder = request.param.partition(":")[0], tmp_path_factory.mktemp("experts")
    config = transformers.AutoConfig.for_model(kind, **SIZES | MODELS[request.param])
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.normal_("norm" in name, 0.3)
    model.save_pretrained(folder)
    return model, folder


def their_logits(model):
    return model(torch.tensor(TOKENS), use_cache=False).logits.numpy()


def test_logits_and_cached_decoding_match(saved):
    theirs, ours = saved[0], loopjax.load(saved[1])
    np.testing.assert_allclose(ours(TOKENS).logits, their_logits(theirs), atol=1e-4)
    written = theirs.generate(torch.tensor(TOKENS[:, :5]), max_new_tokens=12, do_sample=False)
    assert loopjax.generate(ours, TOKENS[:, :5].tolist(), 12) == written[:, 5:].tolist()


def test_a_converted_model_matches_one_whose_layer_is_repeated(saved, tmp_path):
    loopjax.convert(saved[1], tmp_path, loop_layers=(1, 1), loops=2)
    ours = loopjax.load(tmp_path)
    for loops in (1, 2, 4):
        theirs = copy.deepcopy(saved[0])
        first, looped, last = theirs.model.layers
        theirs.model.layers = torch.nn.ModuleList([first, *[looped] * loops, last])
        theirs.config.num_hidden_layers = loops + 2
        logits = ours(TOKENS, loops=loops).logits
        np.testing.assert_allclose(logits, their_logits(theirs), atol=1e-4)


def test_an_export_loads_there(saved, tmp_path):
    loopjax.export(saved[1], tmp_path)
    fields = json.loads((tmp_path / "config.json").read_text())
    assert fields["model_type"] == saved[0].config.model_type
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).requires_grad_(False)
    np.testing.assert_allclose(their_logits(again), their_logits(saved[0]), atol=1e-6)


def test_the_balancing_loss_of_one_row_and_one_layer_is_theirs(saved, tmp_path):
    theirs = type(saved[0]).from_pretrained(saved[1], num_hidden_layers=1).requires_grad_(False)
    theirs.save_pretrained(tmp_path)
    loss = theirs(torch.tensor(TOKENS[:1]), output_router_logits=True).aux_loss
    reported = float(np.mean(loopjax.load(tmp_path)(TOKENS[:1]).side["loss"]))
    assert reported == pytest.approx(theirs.config.router_aux_loss_coef * float(loss), rel=1e-4)
