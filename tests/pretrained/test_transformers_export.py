"""Exports for transformers and for PEFT, run by those libraries."""

import json
import os

import numpy as np
import pytest
import transformers

import loopjax
from loopjax.layers.parameters import named_parameters, with_parameters
from loopjax.pretrained.for_transformers import KEYS, KINDS

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.interpreted

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
TOKENS = np.random.default_rng(0).integers(0, 256, (2, 9))
ENDS = {"prelude": 1, "coda": 1}
DESIGNS = {
    "plain": {"ffn": "relu", "positions": "none", "norm_gains": False, "logit_scale": 0.5},
    "adapter": ENDS
    | {"injection": "adapter", "adapter_bias": True, "state_std": 0.5, "coda_norm": True}
    | {"norm_placement": "sandwich_sum", "qk_bias": True, "embedding_scale": 2.0, "gate": "mlp"},
    "loop_norm": {"injection": "add", "loop_norm": True, "norm_placement": "sandwich", "coda": 1}
    | {"gate": "linear", "ffn": "swiglu", "ffn_width": 24, "kv_heads": 1, "head_size": 6}
    | {"rotary_base": 100.0, "rotary_scaling": (8, 1, 4, 16), "tie_head": False},
    "decay": {"injection": "decay", "norm_placement": "post", "ffn": "half_relu_squared"}
    | {"qk_norm": True, "qk_norm_gains": False, "qk_norm_eps": 0.1, "rotary_pairs": "adjacent"},
    "orthogonal": {"injection": "orthogonal", "residual_scaling": 0.5, "blocks": 2}
    | {"attention_gate": True, "attention_bias": "all", "ffn": "gelu_tanh"},
    "windows": ENDS
    | {"injection": "unit_sum", "norm": "unit", "norm_eps": 1e-3, "attention_bias": "qkv"}
    | {"windows": (3, 0), "rotary_bases": (10.0, 50.0)},
    "modulated": {"modulation": "time_and_step", "modulation_scale": 3.0, "positions": "learned"}
    | {"norm": "layer", "bias": True, "lora_rank": 2, "lora_blocks": "loop", "coda": 1},
    "routed": {"groups": 2, "gate": "router", "step_scale": 0.0, "modulation": "iteration"},
    "adapters": ENDS
    | {"lora_rank": 20, "lora_loops": 2, "norm": "layer", "bias": True, "qk_norm": True}
    | {"qk_norm_order": "before_rotary", "norm_placement": "sandwich"},
}


@pytest.fixture(autouse=True)
def modules_in_a_scratch_folder(tmp_path_factory, monkeypatch):
    folder = str(tmp_path_factory.getbasetemp() / "modules")
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", folder)


def theirs(folder, **options):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, trust_remote_code=True, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model


def their_output(model, ids, **options):
    with torch.no_grad():
        return model(torch.tensor(ids), **options)


def assert_same_logits_and_text(model, folder, depths, prompts, tolerance):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    tokenizer.padding_side, tokenizer.pad_token = "left", tokenizer.eos_token
    for loops in depths:
        other, ours = theirs(folder, loops=loops), model(TOKENS, loops=loops)
        output = their_output(other, TOKENS)
        np.testing.assert_allclose(output.logits, ours.logits, atol=tolerance)
        if model.config.has_gate:
            np.testing.assert_allclose(output.gate_logits, ours.gate_logits, atol=tolerance)

    lengths = []
    other.register_forward_pre_hook(
        lambda _, __, given: lengths.append(given["input_ids"].shape[1]), with_kwargs=True
    )
    batch = tokenizer(prompts, return_tensors="pt", padding=True)
    written = other.generate(**batch, max_new_tokens=6, do_sample=False, eos_token_id=None)
    ids = [tokenizer(prompt).input_ids for prompt in prompts]
    assert written[:, -6:].tolist() == loopjax.generate(model, ids, 6, loops=loops, stop_tokens=[])
    assert lengths[1:] == [1] * 5  # It read from its cache.


def test_every_key_and_kind_that_is_exported_has_a_design():
    sizes = {"vocab_size", "context", "width", "heads", "loops"}
    assert {key for keys in DESIGNS.values() for key in keys} == set(KEYS) - sizes
    for key, kinds in KINDS.items():
        assert {keys.get(key, "none") for keys in DESIGNS.values()} == set(kinds)


@pytest.mark.parametrize("name", DESIGNS)
def test_each_design_gives_our_logits_and_our_text(name, drawn_model, tmp_path):
    model = drawn_model(**DESIGNS[name])
    loopjax.export(model, tmp_path, to="transformers")
    depths = (1, 3, 2) if model.config.depth_limit else (1, 3, 5)
    assert_same_logits_and_text(model, tmp_path, depths, ["Looped", "It"], 1e-4)


@pytest.mark.compiled
@pytest.mark.parametrize("config", ["lm:smoke", "loopformer:smoke"])
def test_a_trained_run_gives_our_logits_and_our_text(config, tmp_path):
    (tmp_path / "a.txt").write_text("A loop reuses its blocks to think for longer. " * 200)
    model = loopjax.train(config, tmp_path / "run", {"data.train": str(tmp_path / "a.txt")})
    loopjax.export(tmp_path / "run", tmp_path / "out", to="transformers")
    assert_same_logits_and_text(model, tmp_path / "out", (1, 3, 6), ["A loop", "to"], 1e-3)


@pytest.mark.compiled
def test_a_converted_release_gives_our_logits_and_our_text(tmp_path):
    ends = {"prelude": 1, "coda": 1} if os.environ.get("LOOPJAX_TEST_LAYERS") else {}
    looped = {"loop_layers": (14, 15), "loops": 2, "injection": "adapter"}
    loopjax.convert(SMOLLM, tmp_path / "looped", **looped, **ends)
    loopjax.export(tmp_path / "looped", tmp_path / "out", to="transformers")
    model, prompts = loopjax.load(tmp_path / "looped"), ["The first computers were", "def f("]
    assert_same_logits_and_text(model, tmp_path / "out", (1, 4, 2), prompts, 1e-3)
    assert f'base_model: "{SMOLLM}"' in (tmp_path / "out" / "README.md").read_text()


def test_a_schedule_is_followed_and_a_wrong_depth_is_refused(drawn_model, tmp_path):
    model = drawn_model(modulation="time_and_step", step_scale=0.0)
    loopjax.export(model, tmp_path, to="transformers")
    other = theirs(tmp_path, loops=2, schedule=[0.75, 0.25])
    output = their_output(other, TOKENS)
    np.testing.assert_allclose(
        output.logits, model(TOKENS, schedule=[0.75, 0.25]).logits, atol=1e-4
    )
    other.config.loops, other.config.schedule = 3, None
    with pytest.raises(ValueError, match="another depth"):
        their_output(other, TOKENS, cache=output.cache)
    for options in ({"loops": 4}, {"loops": 0}, {"schedule": [0.5, 0.5]}):
        with pytest.raises(ValueError, match="loops"):
            theirs(tmp_path, **options)


def test_it_trains_there_on_packed_texts_and_comes_back(drawn_model, tmp_path):
    loopjax.export(drawn_model(injection="add"), tmp_path / "out", to="transformers")
    other, ids = theirs(tmp_path / "out"), torch.tensor(TOKENS)
    packed = their_output(other, TOKENS.reshape(1, -1), position_ids=torch.arange(18)[None] % 9)
    apart = their_output(other, TOKENS).logits
    np.testing.assert_allclose(packed.logits.reshape(apart.shape), apart, atol=1e-5)

    before = other(ids, labels=ids).loss
    before.backward()
    torch.optim.SGD(other.parameters(), 0.01).step()
    after = their_output(other, TOKENS, labels=ids)
    assert after.loss < before
    other.save_pretrained(tmp_path / "tuned")
    back = loopjax.load(tmp_path / "tuned")
    np.testing.assert_allclose(back(TOKENS).logits, after.logits, atol=1e-4)


def test_bfloat16_runs_there_in_that_type(drawn_model, tmp_path):
    model = drawn_model(**DESIGNS["modulated"])
    loopjax.export(model, tmp_path, to="transformers", param_dtype="bfloat16")
    logits = their_output(theirs(tmp_path), TOKENS).logits
    assert logits.dtype == torch.bfloat16
    assert 0 < np.median(abs(logits.float().numpy() - model(TOKENS).logits)) < 0.02


@pytest.mark.parametrize(
    "family",
    [
        {"ffn": "swiglu", "kv_heads": 1, "lora_rank": 12},  # The keys have room for a rank of 8.
        {"positions": "learned", "norm": "layer", "bias": True, "lora_rank": 2},
    ],
    ids=["llama", "gpt2"],
)
def test_an_adapter_gives_our_logits_in_peft(family, drawn_model, tmp_path):
    peft = pytest.importorskip("peft")
    tuned = drawn_model(loops=1, blocks=2, **family)
    base = drawn_model(loops=1, blocks=2, **family | {"lora_rank": 0})
    shared = {name: named_parameters(tuned)[name] for name in named_parameters(base)}
    loopjax.export(with_parameters(base, shared), tmp_path / "base")
    loopjax.export(tuned, tmp_path / "adapter", to="peft", base=tmp_path / "base")

    other, expected = theirs(tmp_path / "base"), tuned(TOKENS).logits
    assert abs(their_output(other, TOKENS).logits.numpy() - expected).max() > 0.1
    other = peft.PeftModel.from_pretrained(other, tmp_path / "adapter")
    np.testing.assert_allclose(their_output(other, TOKENS).logits, expected, atol=1e-4)
    fields = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())
    assert fields["base_model_name_or_path"] is None
