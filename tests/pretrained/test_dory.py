"""Dory against what transformers gave for a tiny one. test_transformers_dory.py recorded that."""

import json
import re

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import loopjax
from loopjax.config.run import parse_config
from loopjax.families.dory.checkpoint import Dory
from loopjax.layers.parameters import count_parameters, named_parameters, skeleton_of
from loopjax.model.cost import empty_cache
from loopjax.pretrained.loading import model_settings

pytestmark = pytest.mark.interpreted

PROMPT, DEPTHS = 8, (1, 2, 4)
both_modes = pytest.mark.parametrize("mode", ["per_loop", "last_loop"])


@pytest.fixture(scope="module")
def expected(reference):
    return load_file(reference / "dory" / "expected.safetensors")


def changed(release, folder, **fields):
    dory = release("dory")
    dory.config |= fields
    return dory.write(folder)


@both_modes
def test_logits_match_past_the_window_at_several_depths(mode, release, expected, tmp_path):
    model = loopjax.load(changed(release, tmp_path, recurrent_kv_cache_mode=mode))
    told = {"prefix": PROMPT} if mode == "last_loop" else {}
    for loops in DEPTHS:
        found = model(expected["input_ids"], plan=loopjax.Plan.fixed(loops, 4), **told).logits
        np.testing.assert_allclose(found, expected[f"logits_{mode}_{loops}"], rtol=0, atol=1e-4)
    assert abs(expected["logits_per_loop_2"] - expected["logits_last_loop_2"]).max() > 0.01


@both_modes
def test_generation_matches(mode, release, expected, tmp_path):
    model = loopjax.load(changed(release, tmp_path, recurrent_kv_cache_mode=mode))
    prompts = expected["input_ids"][:, :PROMPT].tolist()
    found = loopjax.generate(model, prompts, 12, return_log_probs=True)
    assert [each.output for each in found] == expected[f"tokens_{mode}_2"].tolist()
    log_probs = [each.log_probs for each in found]
    np.testing.assert_allclose(log_probs, expected[f"log_probs_{mode}_2"], rtol=0, atol=1e-4)


def test_what_save_pretrained_writes_is_exported_as_released(release, reference, tmp_path):
    def paired(found):
        names = {"attn_alpha": "lambda_1", "mlp_alpha": "lambda_2"}
        index, half = divmod(int(found[1]), 2)
        return f"layers.{index}.{names.get(found[2], ('self_attn', 'mlp')[half])}"

    dory, released = release("dory"), release("dory")
    dory.tensors = {re.sub(r"layers\.(\d+)\.(\w+)", paired, k): x for k, x in dory.tensors.items()}
    assert sorted(dory.tensors) == json.loads((reference / "dory/paired_keys.json").read_text())
    loopjax.export(dory.write(tmp_path / "saved"), tmp_path / "out")
    written = load_file(tmp_path / "out" / "model.safetensors")
    jax.tree.map(np.testing.assert_array_equal, written, released.tensors)
    fields = json.loads((tmp_path / "out" / "config.json").read_text())
    assert all(released.config[name] == x for name, x in fields.items() if name != "torch_dtype")


def test_a_config_that_counts_pairs_and_lists_no_types_is_the_same(release, reference, tmp_path):
    counts = {"num_hidden_layers": 5, "n_input_layers": 2, "n_output_layers": 1}
    unlisted = dict.fromkeys(("n_recurrent_layers", "layer_types", "rope_parameters"))
    folder = changed(release, tmp_path, **counts, **unlisted)
    assert model_settings(folder) == model_settings(reference / "dory")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"n_input_layers": 2}, "must add up to num_hidden_layers"),
        ({"n_input_layers": 3}, "must be even"),
        ({"layer_types": ["chunked", "mlp"] * 5}, 'one of layer_types is "chunked"'),
        ({"sliding_window": None}, "sliding_window must be a whole number"),
        ({"rope_parameters": {"rope_theta": 10}}, "needs a section sliding_attention"),
        (
            {"rope_parameters": {"sliding_attention": {"rope_theta": 10, "rope_type": "yarn"}}},
            'rope_type is "yarn"',
        ),
        ({"recurrent_kv_cache_mode": "first_loop"}, "recurrent_kv_cache_mode is"),
        ({"initializer_range": 0}, "initializer_range must be a number above 0"),
        ({"attention_bias": True}, "attention_bias is true"),
    ],
)
def test_a_config_that_would_be_misread_is_refused(fields, message, release, tmp_path):
    with pytest.raises(loopjax.UserError, match=message):
        loopjax.load(changed(release, tmp_path, **fields))


def test_the_recipe_has_the_released_tensors_and_a_cache_of_their_windows():
    config = parse_config(loopjax.load_config("dory:paper")).transformer
    skeleton = skeleton_of(loopjax.LoopedTransformer, config)
    assert Dory().fits(config) and round(count_parameters(skeleton), -8) == 4e9
    assert len(Dory().layout(config, named_parameters(skeleton))) == 507
    for sharing, passes in (("none", 8 + 2 * 20 + 8), ("last", 36)):
        own = config.changed(cache_sharing=sharing)
        cache = jax.eval_shape(lambda own=own: empty_cache(own, 1, 16384, 2))
        assert count_parameters(cache) == passes // 4 * (3 * 1024 + 16384) * 2 * 4 * 256


def test_a_model_that_the_layout_cannot_hold_takes_ours():
    config = parse_config(loopjax.load_config("dory:smoke")).transformer.changed(vocab_size=9)
    assert Dory().fits(config.changed(windows=(4, 4, 4, 0) * 2))
    for changes in ({"windows": (4, 2)}, {"rotary_bases": (10, 20)}, {"logit_scale": 1.0}):
        assert not Dory().fits(config.changed(**changes))
    with pytest.raises(loopjax.UserError, match="qk_norm has no effect on this block"):
        loopjax.ModelConfig(**vars(config) | {"qk_norm": True})


@pytest.mark.slow
@pytest.mark.longest
def test_it_trains_generates_is_exported_and_is_diagnosed(small_run, corpus, tmp_path):
    recipe = {"train.steps": 60, "optimizer.learning_rate": 0.01}
    loopjax.train("dory:smoke", tmp_path / "run", small_run | recipe)
    first, *_, last = loopjax.read_metrics(tmp_path / "run")
    assert last["loss"] < 0.6 * first["loss"]

    loopjax.export(tmp_path / "run", tmp_path / "out")
    assert json.loads((tmp_path / "out" / "config.json").read_text())["model_type"] == "dory"
    model = loopjax.load(tmp_path / "out")
    [new] = loopjax.generate(model, [[55, 32]], 8, stop_tokens=())
    assert new == np.asarray(model([[55, 32, *new[:-1]]]).logits)[0, 1:].argmax(-1).tolist()
    results = loopjax.diagnose(model, corpus, tmp_path / "diagnosis", limit=8)
    assert np.isfinite(results.where(condition="last_cache", metric="cost").values()).all()

    source = {"init.source": str(tmp_path / "out"), "train.steps": 2, "train.batch_size": 8}
    given = {key: x for key, x in small_run.items() if not key.startswith("model.")}
    loopjax.train("finetune:lora", tmp_path / "tuned", given | source)
    assert loopjax.read_metrics(tmp_path / "tuned")[0]["loss"] < 0.6 * first["loss"]
