"""What a user's block or cell can do, and what it gets."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import loopjax
from loopjax import ModelConfig, UserError
from loopjax.layers.parameters import named_parameters, with_parameters
from loopjax.model.cost import empty_cache
from loopjax.model.spec import RunSpec, Span
from loopjax.runs.migrations import exported_model
from loopjax.training.objectives.terms import Term, with_side_losses

pytestmark = pytest.mark.interpreted


def shapes(function, *arguments, **options):
    return jax.eval_shape(lambda: function(*arguments, **options))


class Reporting(loopjax.Block):
    def __call__(self, x, context, cache):
        context.report("by_expert", jnp.arange(8.0))
        context.report("by_row_and_expert", jnp.ones((len(x), 8)))
        context.report("by_row", x[:, 0, 0])
        context.report("by_position", x[..., 0])
        return *super().__call__(x, context, cache), {
            "loss": 2.0 if context.iteration is None else 1
        }


@pytest.mark.parametrize(("rows", "length"), [(8, 8), (2, 5)])
def test_a_side_value_keeps_its_shape_whatever_the_batch(make_model, rows, length):
    model = make_model(block=Reporting, prelude=1, coda=1)
    side = jax.eval_shape(lambda: model(np.zeros((rows, length), int)).side)
    assert side["by_expert"].shape == (1, 8, 3)
    assert side["by_row_and_expert"].shape == (1, rows, 8, 3)
    assert side["by_row"].shape == side["by_position"].shape == (1, rows, length, 3)
    assert side["prelude/by_expert"].shape == side["coda/by_expert"].shape == (8,)
    assert side["coda/by_row"].shape == (rows, length)


def test_losses_of_the_prelude_and_the_coda_are_trained(make_model, tokens):
    output = make_model(block=Reporting, prelude=1, coda=1)(tokens, loops=2)
    terms = output.side_terms(np.ones(tokens.shape))
    assert terms["cell/by_expert/5"] == (5 * tokens.size, tokens.size)
    terms = {name: Term(*term) for name, term in (terms | {"loss": (0, 1)}).items()}
    assert with_side_losses(terms)["loss"].total == (2 + 1 + 2) * tokens.size


def test_a_row_that_starts_late_reports_what_it_would_alone(make_model, tokens):
    model, only_second = make_model(block=Reporting), np.array([[0.0] * 8, [1.0] * 8])
    spec = RunSpec(loopjax.Plan.fixed(3), Span(first=np.array([[1], [2]])))
    late = jax.jit(lambda: model.forward({"inputs": tokens}, spec).side_terms(only_second))()
    alone = model(tokens, loops=2).side_terms(only_second)
    np.testing.assert_allclose(late["cell/by_position"], alone["cell/by_position"], rtol=1e-5)


def test_stored_code_keeps_the_keys_that_only_it_may_read():
    stored = {"block": {"code": "Reporting"}, "positions": "none", "rotary_base": 50.0}
    assert ModelConfig.of(exported_model(stored) | {"block": Reporting}).rotary_base == 50
    with pytest.raises(UserError, match="rotary_base has no effect"):
        ModelConfig(**stored | {"block": Reporting})


class Noisy(loopjax.Block):
    def __init__(self, config, rngs):
        super().__init__(config, rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x, context, cache):
        context.capture("kept", self.dropout(jnp.ones_like(x)) > 0)
        return super().__call__(x, context, cache)


def test_each_pass_of_a_block_has_a_mask_of_its_own_and_only_with_a_key(make_model, tokens):
    model = make_model(block=Noisy, blocks=2, prelude=1, coda=1)
    assert all(kept.all() for kept in model(tokens, capture="kept").captured.values())
    first, again, other = (
        model(tokens, capture="kept", key=jax.random.key(seed)).captured for seed in (0, 0, 1)
    )
    masks = np.concatenate([x.reshape(-1, tokens[0].size * 16) for x in first.values()])
    assert len(np.unique(masks, axis=0)) == (1 + 3 * 2 + 1) * len(tokens)
    assert masks.mean() == pytest.approx(0.5, abs=0.05)
    assert (first["kept"] == again["kept"]).all()
    assert (first["kept"] != other["kept"]).any()


class Counting(loopjax.Cell):
    def __init__(self, config, rngs):
        super().__init__(config, rngs)
        self.count = loopjax.Buffer(jnp.zeros(2))

    def __call__(self, state, step):
        step.report("seen", self.count[...])
        self.count[...] += step.number
        return state


def test_a_buffer_is_constant_within_a_pass_which_gives_its_mean_change(make_model, tokens):
    model = make_model(cell=Counting)
    before = np.array(model.groups[0].count[...])
    output = model(tokens, loops=2)  # Its plan has a third iteration, which is skipped.
    np.testing.assert_array_equal(output.side["seen"][0].T, [before] * 2)
    change, weight = output.side_terms(np.ones(tokens.shape))["change/groups.0.count"]
    np.testing.assert_allclose(change / weight, [1.5, 1.5], rtol=1e-6)
    np.testing.assert_array_equal(model.groups[0].count[...], before)


class Serial(nnx.Module):
    """The shipped block, written by a user."""

    def __init__(self, config, rngs):
        self.attention = loopjax.Attention(config, rngs)
        self.ffn = loopjax.FeedForward(config, rngs)

    def __call__(self, x, context, cache):
        def norm(x):
            return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)

        attention, ffn = context.scales
        mixed, cache = self.attention(attention.input * norm(x), context, cache)
        x += attention.update * mixed
        return x + ffn.update * self.ffn(ffn.input * norm(x)), cache


class OneByOne(loopjax.Cell):
    def __call__(self, state, step):
        for block in self.blocks:
            state = step.apply(block, state)
        return state


def test_own_code_gets_the_loops_norm_step_scales_and_modulation(make_model, tokens):
    settings = {"step_scale": 0.0, "modulation": "time_and_step", "loop_norm": True}
    shipped = make_model(**settings)
    own = make_model(**settings, block=Serial, cell=OneByOne)
    own = with_parameters(own, named_parameters(shipped))
    ours, theirs = (model(tokens, schedule=[0.7, 0.3]).logits for model in (own, shipped))
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


class Deaf(Serial):
    def __call__(self, x, context, cache):
        return self.attention(x, context, cache)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"block": Deaf, "step_scale": 0.0}, "context.scales"),
        ({"block": Deaf, "modulation": "iteration"}, "context.scales"),
        ({"cell": OneByOne, "local_slots": 2}, "never calls self.run_blocks"),
    ],
)
def test_a_mechanism_that_would_not_act_is_refused(make_model, tokens, settings, message):
    with pytest.raises(UserError, match=message):
        shapes(make_model(**settings), tokens)


def test_a_model_that_was_stored_with_mechanisms_that_passed_it_by_stays_so(make_model, tokens):
    plain = make_model(block=Deaf, cell=OneByOne)
    settings = {"step_scale": 0.0, "modulation": "iteration", "loop_norm": True}
    stored = make_model(block=Deaf, cell=OneByOne, **settings, applies_to="shipped")
    assert not [name for name in named_parameters(stored) if "modulation" in name]
    stored = with_parameters(stored, named_parameters(stored) | named_parameters(plain))
    np.testing.assert_allclose(stored(tokens).state, plain(tokens).state, atol=1e-5)


class Unmixed(nnx.Module):
    def __init__(self, config, rngs):
        pass

    def __call__(self, x, context, cache):
        return jnp.cumsum(x, axis=1), cache


class WithoutCache(loopjax.Block):
    attention_type = Unmixed


def test_attention_that_keeps_no_cache_runs_whole_rows_and_refuses_to_decode(make_model, tokens):
    model = make_model(block=WithoutCache)
    assert shapes(model, tokens).logits.shape == (2, 8, 11)
    with pytest.raises(UserError, match="keeps nothing in the cache"):
        cache = empty_cache(model.config, 2, 8, 3)
        shapes(model.forward, {"inputs": tokens}, RunSpec(loopjax.Plan.fixed(3)), cache)


class Averaging(Unmixed):
    def __call__(self, x, context, cache):
        return context.attention_mask().astype(x.dtype) @ x, cache


class Masking(loopjax.Block):
    attention_type = Averaging


def test_own_attention_takes_the_mask_or_is_refused_where_it_matters(make_model, tokens):
    segments = np.array([[0] * 4 + [1] * 4] * 2)
    with pytest.raises(UserError, match="attention_mask"):
        shapes(make_model(block=WithoutCache), tokens, segments=segments)
    model = make_model(block=Masking)
    packed = model(tokens, segments=segments).logits
    np.testing.assert_allclose(packed[:, 4:], model(tokens[:, 4:]).logits, atol=1e-4)


class Forgetful(Serial):
    def __call__(self, x, context, cache):
        return super().__call__(x, context, cache)[0], cache


class Bare(Serial):
    def __call__(self, x, context, cache):
        return x


class Assigning(Serial):
    def __call__(self, x, context, cache):
        self.ffn.up.kernel[...] += 1
        return x, cache


@pytest.mark.parametrize(
    ("block", "message"),
    [(Forgetful, "lost this token's keys"), (Bare, "must return"), (Assigning, "loopjax.Buffer")],
)
def test_a_slip_in_a_block_is_named(make_model, tokens, block, message):
    model = make_model(block=block)
    with pytest.raises(UserError, match=message):
        cache = empty_cache(model.config, 2, 8, 3)
        shapes(model.forward, {"inputs": tokens}, RunSpec(loopjax.Plan.fixed(3)), cache)


class WithScalars(loopjax.Block):
    def __init__(self, config, rngs):
        super().__init__(config, rngs)
        self.gain, self.seen = nnx.Param(jnp.ones(())), loopjax.Buffer(jnp.zeros((), int))


def test_scalars_and_large_counts_are_exported(make_model, tmp_path):
    model = make_model(block=WithScalars)
    model.groups[0].blocks[0].seen = loopjax.Buffer(jnp.int32(2**24 + 1))
    loopjax.export(model, tmp_path)
    loaded = named_parameters(loopjax.load(tmp_path, config={"model": {"block": WithScalars}}))
    for name, value in named_parameters(model).items():
        np.testing.assert_array_equal(loaded[name], value, strict=True)


def test_captured_values_add_up_to_the_stream(make_model, tokens):
    model = make_model(blocks=2, prelude=1, kv_heads=1)
    names = ["attention_map", "values", "attention_output", "ffn_output", "block_output"]
    segments = np.array([[0] * 3 + [1] * 5] * 2)
    output = model(tokens, loops=2, segments=segments, capture=names)
    found = jax.device_get(output.captured)
    assert found["attention_map"].shape == (2, 2, 2, 2, 8, 8)
    stream = found["prelude/block_output"][0]
    for loop, layer in np.ndindex(2, 2):
        maps, values = found["attention_map"][loop, layer], found["values"][loop, layer]
        assert not np.triu(maps, 1).any() and not maps[..., 3:, :3].any()
        mixed = np.einsum("bhqk,bkd->bqhd", maps, values[:, :, 0]).reshape(2, 8, -1)
        update = mixed @ np.asarray(model.groups[0].blocks[layer].attention.out.kernel[...])
        np.testing.assert_allclose(found["attention_output"][loop, layer], update, atol=1e-5)
        stream = stream + update + found["ffn_output"][loop, layer]
        np.testing.assert_allclose(found["block_output"][loop, layer], stream, atol=1e-4)
    np.testing.assert_allclose(output.state, stream, atol=1e-4)


def test_a_router_hides_the_tokens_that_have_left_from_the_maps(make_model, tokens):
    model = make_model(cell="mor_token", block=Reporting)
    output, plain = model(tokens, capture="attention_map"), model(tokens)
    np.testing.assert_allclose(output.side["by_position"], plain.side["by_position"], atol=1e-4)
    active = np.asarray(output.side["active"][0, :, :, -1]) > 0
    maps = np.asarray(output.captured["attention_map"][-1, 0]).sum(1)
    assert 0 < active.mean() < 1
    assert not (maps * ~active[:, None]).any()
    np.testing.assert_allclose(output.logits, plain.logits, atol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"capture": "attention_maps"}, "Did you mean 'attention_map'"),
        ({"edit": loopjax.Freeze(1, loop=3)}, "one of the model's groups"),
        ({"state": np.zeros((1, 1, 16))}, "state must have the shapes"),
        ({"capture": "keys", "readout": "entropy", "threshold": 1}, "no capture"),
    ],
)
def test_a_call_that_cannot_apply_is_refused(make_model, tokens, call, message):
    with pytest.raises(UserError, match=message):
        shapes(make_model(), tokens, **call)


def test_embeddings_take_the_place_of_tokens(make_model, tokens):
    model = make_model(positions="learned", embedding_scale=2.0)
    vectors = np.asarray(model.embedding[...])[tokens]
    np.testing.assert_array_equal(model.embed(tokens), vectors)
    np.testing.assert_allclose(model(vectors).logits, model(tokens).logits, atol=1e-5)
    with pytest.raises(UserError, match=r"embeddings of shape \[batch, length, 16\]"):
        model(vectors[..., :8])


@pytest.mark.parametrize(
    "settings",
    [
        {"adapter_bias": True},
        {"modulation_init": "zero"},
        {"memory_gate": "scalar"},
        {"positions": "learned", "rotary_base": 500},
        {"block": "mixer", "visibility": "bidirectional", "positions": "none", "kv_heads": 1},
    ],
)
def test_a_key_that_nothing_reads_is_refused_unless_it_was_stored(settings):
    *others, key = settings
    with pytest.raises(UserError, match=f"model.{key} has no effect"):
        ModelConfig(**settings)
    assert ModelConfig.of(settings) == ModelConfig(**{name: settings[name] for name in others})


class AddsUp(loopjax.Block):
    def __init__(self, config, rngs):
        super().__init__(config, rngs)
        self.count = loopjax.Buffer(jnp.int32(2**30))

    def __call__(self, x, context, cache):
        self.count[...] += x[0, 0, 0].astype(int)
        return x + 2, cache


class SharesABlock(loopjax.Cell):
    @classmethod
    def shared(cls, config, rngs):
        return {"common": (config.block or loopjax.Block)(config, rngs)}

    def __call__(self, state, step):
        return step.apply(step.model.common, state)


def test_a_large_count_that_loops_share_takes_the_mean_of_their_changes(make_model):
    model = make_model(cell=SharesABlock, block=AddsUp, groups=2, loops=1)
    model.common.count.set_value(jnp.int32(2**30))
    terms = model(np.ones((1, 1, 16), np.float32)).side_terms(np.ones(()))
    assert terms["change/common.count"] == ((1 + 3) / 2, 1)


def test_a_block_that_loops_share_gets_adapters_and_modulation(make_model, tokens):
    model = make_model(cell=SharesABlock, lora_rank=2, modulation="iteration")
    assert {"common.ffn.up.lora_a", "common.modulation.kernel"} <= named_parameters(model).keys()
    assert shapes(model, tokens).logits.shape == (2, 8, 11)


class CallsDirectly(loopjax.Cell):
    def __call__(self, state, step):
        return self.blocks[0](state, step.context, None)[0]


def test_a_block_that_a_cell_calls_directly_is_refused_where_it_would_go_without(
    make_model, tokens
):
    model = make_model(cell=CallsDirectly)
    assert shapes(model, tokens).logits.shape == (2, 8, 11)
    with pytest.raises(UserError, match="directly"):
        cache = empty_cache(model.config, 2, 8, 3)
        shapes(model.forward, {"inputs": tokens}, RunSpec(loopjax.Plan.fixed(3)), cache)
    with pytest.raises(UserError, match="directly"):
        shapes(make_model(cell=CallsDirectly, step_scale=0.0), tokens)


class Doubling:
    def run_blocks(self, x, step, blocks=None):
        return 2 * super().run_blocks(x, step, [])


class Mixed(Doubling, loopjax.Cell):
    pass


def test_the_loops_norm_follows_a_run_blocks_that_comes_from_a_mixin(make_model, tokens):
    model = make_model(cell=Mixed, loop_norm=True)
    normed = model(tokens).state / model.final_norm.gain[...]
    np.testing.assert_allclose(np.square(normed).mean(-1), 1, rtol=1e-3)


class Wrapping(loopjax.Cell):
    def __call__(self, state, step):
        return step.apply(lambda *arguments: self.blocks[0](*arguments), state)


def test_a_function_that_hides_a_blocks_adapters_is_refused(make_model, tokens):
    with pytest.raises(UserError, match="adapters"):
        shapes(make_model(cell=Wrapping, block=Serial, lora_rank=2), tokens)
