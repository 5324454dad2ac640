"""What every family must do. A new folder is tested here as soon as it has `EXAMPLES`.

Nothing is compiled: each example's passes are traced once and evaluated by NumPy, and the rest is
only lowered. tests/pretrained/test_reference.py has XLA run most families.
"""

import dataclasses
import functools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import loopjax
from loopjax.halting.readouts import Exit, find_readout
from loopjax.layers.parameters import named_parameters, with_parameters
from loopjax.model.cost import empty_cache
from loopjax.model.dtypes import reconfigured, with_dtypes
from loopjax.model.spec import RunSpec, Training
from loopjax.model.token_flops import flops_at_depth
from loopjax.pretrained.mapping import function_of
from loopjax.recurrence.plan import Backward
from loopjax.registry import FAMILIES, registered

pytestmark = pytest.mark.interpreted

# An example states what differs from these. One that is named as a mapping, or as
# MAPPING:VARIANT, must be exported in that layout.
SIZES = {"vocab_size": 11, "context": 8, "width": 16, "blocks": 1, "loops": 3}
EXAMPLES = registered("cell", "EXAMPLES") | registered("checkpoint", "EXAMPLES")
CHECKPOINTS = registered("checkpoint", "CHECKPOINTS")
PROMPT = 2
# Row n has the first n tokens of the last row, and from there on others.
_LAST = np.random.default_rng(1).integers(0, 11, 8, np.int32)
TOKENS = np.where(np.arange(8) < np.arange(9)[:, None], _LAST, (_LAST + 1) % 11)

every_example = pytest.mark.parametrize("name", EXAMPLES)


def skeleton(name, **sizes):
    config = loopjax.ModelConfig(**SIZES | EXAMPLES[name] | sizes)
    return jax.eval_shape(lambda: loopjax.LoopedTransformer(config, nnx.Rngs(0)))


@functools.cache
def model_of(name):
    """Weights come from NumPy, which compiles nothing and leaves none at a neutral value."""
    shapes, rng = skeleton(name), np.random.default_rng(0)
    values = {}
    for key, x in named_parameters(shapes).items():
        # Larger matrices would amplify rounding until it looked like a fault.
        spread = x.shape[0] ** -0.5 if key.endswith("kernel") else 0.3
        values[key] = np.float32(key.endswith("gain") + spread * rng.standard_normal(x.shape))
    return with_parameters(shapes, jax.device_put(values))


def batch_for(config):
    rows = np.ones(len(TOKENS), np.int32)
    prefix = {"prefix": PROMPT * rows} if config.visibility == "prefix" else {}
    identifiers = {"identifiers": rows} if config.identifiers else {}
    return {"inputs": TOKENS, **prefix, **identifiers}


def can_exit(config):
    return not (config.reads_schedule or config.halts_by_row)


def decoded(model, batch, plan):
    """The features of the prompt at once, and then of one token at a time."""
    tokens = batch["inputs"]
    cache = empty_cache(model.config, *tokens.shape, plan.max_loops)
    prompt = model.forward(batch | {"inputs": tokens[:, :PROMPT]}, RunSpec(plan), cache)
    model = model.prepared(plan)

    def feed(cache, at):
        token = {"inputs": tokens[:, at, None], "positions": jnp.full((len(tokens), 1), at)}
        output = model.forward(token, RunSpec(plan, continues=True), cache)
        return output.cache, output.features[:, 0]

    _, later = jax.lax.scan(feed, prompt.cache, jnp.arange(PROMPT, tokens.shape[1]))
    return jnp.concatenate([prompt.features, later.swapaxes(0, 1)], 1)


@jax.jit
def passes_of(model, tokens, at_once):
    """With `at_once`, the full pass has one loop, and every token exits after the first."""
    batch = batch_for(model.config) | {"inputs": tokens}
    plan = loopjax.Plan.fixed(jnp.where(at_once, 1, model.loops), model.loops)
    passes = {"full": model.forward(batch, RunSpec(plan)).features}
    if model.config.visibility != "bidirectional":
        passes["decoded"] = decoded(model, batch, plan)
    if can_exit(model.config):
        exit = Exit(find_readout(first_feature), jnp.where(at_once, -1e9, 1e9))
        output = model.forward(batch, RunSpec(loopjax.Plan.fixed(model.loops), depth=exit))
        passes |= {"exited": output.features, "depths": output.exit_loops}
    return passes


def first_feature(now, before):
    return now.state[..., 0]


@functools.cache
def passes(name, at_once):
    return jax.device_get(passes_of(model_of(name), TOKENS, at_once))


def test_every_folder_and_all_that_it_offers_has_an_example():
    folders = {path.parent.name for path in FAMILIES.glob("*/__init__.py")}
    for folder in folders:
        texts = (path.read_text() for path in (FAMILIES / folder).glob("*.py"))
        assert any("\nEXAMPLES" in text for text in texts), f"families/{folder} needs EXAMPLES."
    assert folders and CHECKPOINTS.keys() <= {name.partition(":")[0] for name in EXAMPLES}
    for key in ("cell", "block", "injection", "gate"):
        offered = registered("cell", f"{key.upper()}S")
        assert offered.keys() <= {example.get(key) for example in EXAMPLES.values()}
    assert registered("cell", "MECHANISMS").keys() <= set().union(*EXAMPLES.values())


@every_example
def test_a_token_changes_the_positions_that_see_it_and_no_others(name):
    features, visibility = passes(name, False)["full"], model_of(name).config.visibility
    changed = abs(features[:-1] - features[-1]).max(-1) > 1e-4
    seen_by_all = {"causal": 0, "prefix": PROMPT, "bidirectional": 8}[visibility]
    first_changed, position = np.indices(changed.shape)
    expected = (position >= first_changed) | (first_changed < seen_by_all)
    np.testing.assert_array_equal(changed, expected)


@every_example
def test_its_weights_can_be_held_in_a_quarter_of_the_memory(name):
    def size(model):
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(model))

    wide = skeleton(name, width=512)
    assert size(with_dtypes(wide, param_dtype="int8")) < 0.28 * size(wide)
    held = with_dtypes(model_of(name), param_dtype="int8")
    found, expected = passes_of(held, TOKENS, True)["full"], passes(name, True)["full"]
    assert 0 < np.median(abs(found - expected)) < 0.05 * np.median(abs(expected))


@every_example
def test_cached_decoding_equals_the_full_pass_or_is_refused(name):
    if model_of(name).config.visibility == "bidirectional":
        with pytest.raises(loopjax.UserError, match="neither write nor score"):
            loopjax.generate(model_of(name), [[1]], 1)
        return
    for found in (passes(name, False), passes(name, True)):
        np.testing.assert_allclose(found["decoded"], found["full"], atol=1e-4)


@pytest.mark.parametrize("name", [name for name in EXAMPLES if EXAMPLES[name].get("loops") != 1])
def test_the_last_loops_cache_decodes_as_one_pass_reads_it_or_is_refused(name):
    config = model_of(name).config
    if config.routes or config.visibility == "bidirectional":
        with pytest.raises(loopjax.UserError, match="cache_sharing"):
            config.changed(cache_sharing="last")
        return

    @jax.jit
    def both(model):
        batch = batch_for(config) | {"inputs": jnp.asarray(TOKENS)}
        plan = loopjax.Plan.fixed(model.loops)
        spec = RunSpec(plan, prompt_lengths=jnp.full(len(TOKENS), PROMPT))
        return decoded(model, batch, plan), model.forward(batch, spec).features

    found, expected = jax.device_get(both(reconfigured(model_of(name), cache_sharing="last")))
    np.testing.assert_allclose(found, expected, atol=1e-4)
    np.testing.assert_allclose(
        found[:, :PROMPT], passes(name, False)["full"][:, :PROMPT], atol=1e-4
    )


@every_example
def test_an_exit_equals_the_full_pass_of_its_depth_or_is_refused(name):
    model = model_of(name)
    if not can_exit(model.config):
        with pytest.raises(loopjax.UserError, match="no token can exit early"):
            model(**batch_for(model.config), readout="hidden_l2", threshold=0.5)
        return
    for at_once, depth in ((False, model.loops), (True, 1)):
        found = passes(name, at_once)
        assert found["depths"].max() == depth
        np.testing.assert_allclose(found["exited"], found["full"], atol=1e-4)


@every_example
def test_its_flops_are_those_that_xla_counts_with_the_loop_unrolled(name):
    """So wide that matmuls are nearly all, and with so many rows that their own work is."""
    model, tokens = skeleton(name, width=1024, context=64), np.zeros((64, 64), np.int32)
    counted = tokens.size * flops_at_depth(model.config, 64, model.loops)
    plan = dataclasses.replace(loopjax.Plan.fixed(model.loops), backward=Backward(unrolled=True))

    def logits(model, batch):
        return model.read(model.run(batch, plan).state, batch)

    by_xla = jax.jit(logits).lower(model, {"inputs": tokens}).cost_analysis()["flops"]
    if model.config.experts:  # XLA counts the rows that pad their tiles too.
        assert counted < by_xla < 1.25 * counted
    else:
        assert counted == pytest.approx(by_xla, rel=0.015)


@every_example
def test_its_training_gradient_lowers_for_a_tpu_and_for_cuda(name, lower):
    model, tokens = skeleton(name, context=128, width=256), np.zeros((2, 128), np.int32)

    @jax.jit
    @jax.grad
    def gradient(model, keys, drawn):
        training = Training(progress=jnp.float32(0.5))
        plan = dataclasses.replace(loopjax.Plan.fixed(drawn, model.loops), backward=Backward())
        spec = RunSpec(plan, keys=keys, training=training)
        output = model.forward({"inputs": tokens}, spec.but(causal_routing=False))
        reported = sum(value.sum() for value in output.side.values())
        return model.feature_losses(output.features, tokens).sum() + reported

    keys = jax.eval_shape(lambda: jax.random.split(jax.random.key(0), 2))
    for program in lower(gradient, model, keys, model.loops):
        has_fused_gradient = re.search("splash_mha_dq|fmhaSoftmaxBackward", program.text)
        assert has_fused_gradient or not model.config.attends
        assert not program.rounded_matmuls


@every_example
def test_an_export_has_its_layout_and_loads_as_the_same_model(name, tmp_path):
    model, mapping = model_of(name), CHECKPOINTS.get(name.partition(":")[0])
    loopjax.export(model, tmp_path)
    loaded, fields = loopjax.load(tmp_path), json.loads((tmp_path / "config.json").read_text())
    assert fields["model_type"] == (
        mapping.model_type if mapping and mapping.is_written else "loopjax"
    )
    assert function_of(loaded.config) == function_of(model.config)
    jax.tree.map(np.testing.assert_array_equal, *map(named_parameters, (loaded, model)))
