import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import loopjax
from loopjax.cli import main
from loopjax.config.init import InitConfig
from loopjax.data.tokenizer import Tokenizer
from loopjax.layers.parameters import named_parameters, with_parameters
from loopjax.model.jaxpr_flops import count_flops
from loopjax.model.token_flops import forward_flops
from loopjax.pretrained.derived import derived_parameters

pytestmark = pytest.mark.interpreted

LAYERS, TOKENS = 6, np.random.default_rng(0).integers(0, 257, (2, 12))
SIZES = {"vocab_size": 257, "context": 32, "width": 16, "heads": 2, "ffn_width": 24}
FAMILIES = {
    "gpt2": {"positions": "learned", "norm": "layer", "bias": True, "ffn": "gelu_tanh"},
    "llama": {"ffn": "swiglu", "kv_heads": 1},
    "qwen2": {"ffn": "swiglu", "attention_bias": "qkv"},
    "qwen3": {"ffn": "swiglu", "qk_norm": True, "qk_norm_order": "before_rotary"},
}


def scrambled(model, pattern=""):
    """With no weight whose name has `pattern` left at a neutral value."""
    rng = np.random.default_rng(0)
    values = {
        name: jnp.float32(name.endswith(".gain") + 0.2 * rng.standard_normal(x.shape))
        if pattern in name
        else x
        for name, x in named_parameters(model).items()
    }
    return with_parameters(model, values)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    for name, options in FAMILIES.items():
        config = loopjax.ModelConfig(**SIZES, **options, blocks=LAYERS, loops=1)
        model = scrambled(
            jax.eval_shape(lambda c=config: loopjax.LoopedTransformer(c, nnx.Rngs(0)))
        )
        model.tokenizer = Tokenizer.load("bytes")
        loopjax.export(model, folder / name)
    return folder


def converted(source, folder, **options):
    loopjax.convert(source, folder / "converted", **options)
    return loopjax.load(folder / "converted")


def assert_same_logits(first, second, **depth):
    np.testing.assert_allclose(first(TOKENS, **depth).logits, second(TOKENS).logits, atol=1e-4)


def layer(model, part, index):
    stack = {"prelude": model.prelude, "loop": model.groups[0].blocks, "coda": model.coda}[part]
    return np.asarray(stack[index].ffn.up.kernel[...])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_fold_at_full_rank_is_the_original_and_unrolls_to_it(sources, tmp_path, family):
    model = converted(sources / family, tmp_path, fold=3, rank=99)
    original = loopjax.load(sources / family)
    assert (model.config.blocks, model.loops) == (2, 3)
    assert_same_logits(model, original)

    main(["export", str(tmp_path / "converted"), "--out", str(tmp_path / "plain"), "--unroll"])
    assert json.loads((tmp_path / "plain/config.json").read_text())["model_type"] == family
    again = named_parameters(loopjax.load(tmp_path / "plain"))
    for name, value in named_parameters(original).items():
        np.testing.assert_allclose(again[name], value, atol=1e-5)


@pytest.mark.parametrize(
    ("by", "members"),
    [
        ("mean", [(0, 3), (1, 4), (2, 5)]),
        ("stride", [(0,), (2,), (5,)]),
        ("lowest", [(0,), (1,), (2,)]),
    ],
)
def test_shared_layers_and_the_best_adapters_of_their_rank(sources, tmp_path, by, members):
    model = converted(sources / "llama", tmp_path, fold=2, fold_by=by, rank=3)
    original = loopjax.load(sources / "llama")
    for index, own in enumerate(members):
        shared = np.mean([layer(original, "loop", n) for n in own], 0)
        np.testing.assert_allclose(layer(model, "loop", index), shared, atol=1e-6)
        up = model.groups[0].blocks[index].ffn.up
        for loop in range(2):
            lost = layer(original, "loop", index + 3 * loop) - shared
            left = np.linalg.norm(lost - up.lora_a[...][loop] @ up.lora_b[...][loop])
            # Eckart and Young: no matrix of rank 3 leaves less.
            least = np.linalg.norm(np.linalg.svd(lost, compute_uv=False)[3:])
            assert left == pytest.approx(least, abs=1e-4)
            assert np.linalg.matrix_rank(up.lora_a[...][loop]) == 3  # or it could not learn


def test_retrofitting_drops_layers_and_starts_as_those_that_stay(sources, tmp_path, capsys):
    flags = ["--prelude", "1", "--loop-layers", "2,3", "--coda", "1", "--out"]
    main(["convert", str(sources / "llama"), *flags, str(tmp_path / "dropped"), "--loops", "1"])
    assert "FLOPs per token" in capsys.readouterr().out
    added = ["--injection", "adapter", "--json"]
    main(["convert", str(sources / "llama"), *flags, str(tmp_path / "looped"), *added])
    sizes, model = json.loads(capsys.readouterr().out), loopjax.load(tmp_path / "looped")
    blocks = sizes["before"]["block_parameters"] * 4 // 6
    assert sizes["after"]["block_parameters"] == blocks + 2 * 16 * 16

    places = [("prelude", 0), ("loop", 0), ("loop", 1), ("coda", 0)]
    for place, former in zip(places, (0, 2, 3, 5), strict=True):
        expected = layer(loopjax.load(sources / "llama"), "loop", former)
        np.testing.assert_array_equal(layer(model, *place), expected)
    assert model.loops == 4
    assert_same_logits(model, loopjax.load(tmp_path / "dropped"))


class Damped(loopjax.Cell):
    def __init__(self, config, rngs):
        super().__init__(config, rngs)
        self.damping = nnx.Param(jnp.zeros(config.width))

    def __call__(self, state, step):
        return self.run_blocks(state, step) - self.damping[...] * state


class Namesake(loopjax.Cell):
    """Its parts have the names of those of shipped mechanisms."""

    def __init__(self, config, rngs):
        super().__init__(config, rngs)
        self.step_scales = nnx.Param(jnp.full(2, 7.0))
        self.gate_keeper = nnx.Param(jnp.full(2, 7.0))


def test_a_users_weights_are_not_taken_for_a_mechanisms(sources):
    def derive(source, **changes):
        asked = source.config.changed(**changes)
        init = InitConfig("source", gate=changes.get("gate"))
        derived = jax.eval_shape(lambda: loopjax.LoopedTransformer(asked, nnx.Rngs(0)))
        wanted = named_parameters(derived)

        def draw(names):
            return {name: jnp.full(wanted[name].shape, 7.0) for name in names}

        old = named_parameters(source)
        return with_parameters(
            derived, derived_parameters(old, source.config, asked, init, wanted, draw)
        )

    first = derive(loopjax.load(sources / "llama"), cell=Namesake)
    assert first.groups[0].step_scales[...].tolist() == [7, 7]
    trained = scrambled(derive(first, gate="linear"), "gate")
    cell, refitted = trained.groups[0], derive(trained, gate="mlp").groups[0]
    np.testing.assert_array_equal(refitted.gate_keeper[...], cell.gate_keeper[...])
    assert np.all(refitted.gate.kernel[...] == 7) and np.all(cell.gate.kernel[...] != 7)


class Forgetful(loopjax.Cell):
    def __init__(self, config, rngs):
        super().__init__(config, rngs)
        self.layers, self.blocks = self.blocks, nnx.List([])


@pytest.mark.parametrize(
    ("family", "added"),
    [
        ("gpt2", {"modulation": "time_and_step", "lora_rank": 2, "lora_loops": 2}),
        ("llama", {"modulation": "iteration", "gate": "mlp", "injection": "add"}),
        ("llama", {"local_slots": 4, "global_slots": 2, "step_scale": float(np.log(np.e - 1))}),
        ("llama", {"cell": Damped}),
    ],
)
def test_what_is_added_starts_as_the_identity(sources, tmp_path, family, added):
    loopjax.convert(sources / family, tmp_path, loop_layers=(2, 3), loops=1, **added)
    model = loopjax.load(tmp_path, config={"model": added})
    assert all(getattr(model.config, key) == value for key, value in added.items())
    assert_same_logits(model, loopjax.load(sources / family))


def test_a_step_scale_leaves_the_first_loop_whole_and_damps_the_others(sources, tmp_path):
    loopjax.convert(sources / "llama", tmp_path, loop_layers=(1, 3), loops=2, step_scale=-30.0)
    tokens = np.arange(12)[None]
    ours, theirs = (loopjax.load(path)(tokens).logits for path in (tmp_path, sources / "llama"))
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.slow
def test_unrolling_takes_in_adapters_modulation_and_step_scales(sources, tmp_path):
    added = {"modulation": "time_and_step", "step_scale": 0.0, "lora_rank": 2, "lora_loops": 2}
    model = converted(sources / "gpt2", tmp_path, loop_layers=(2, 3), loops=4, **added)
    for pattern in ("lora_", "modulation", "step_scales"):
        model = scrambled(model, pattern)
    loopjax.export(model, tmp_path / "plain", unroll=True, loops=3)
    plain = loopjax.load(tmp_path / "plain")
    assert plain.config.blocks == 4 + 3 * 2
    assert_same_logits(model, plain, loops=3)


@pytest.mark.slow
def test_adapters_for_each_loop_decode_exit_and_are_counted(sources, tmp_path):
    model = converted(sources / "llama", tmp_path, loop_layers=(1, 4), fold=2, rank=3)
    prompts = TOKENS[:, :6].tolist()
    never = {"readout": "top1", "threshold": 2.0}
    written = loopjax.generate(model, prompts, 6, stop_tokens=(), **never)
    whole = np.hstack([prompts, written])
    np.testing.assert_array_equal(model(whole).logits.argmax(-1)[:, 5:-1], written)

    plain = converted(sources / "llama", tmp_path / "plain", loop_layers=(1, 4), fold=2)
    trace = jax.make_jaxpr(lambda m: m.run({"inputs": TOKENS}, loopjax.Plan.fixed(2)).state)
    traced = [count_flops(trace(m)) for m in (model, plain)]
    counted = [forward_flops(m.config, 12, 2) * TOKENS.size for m in (model, plain)]
    assert traced[0] - traced[1] == counted[0] - counted[1] > 0


@pytest.mark.slow
def test_init_keys_convert_as_the_command_does_and_lora_alone_trains(sources, tmp_path, corpus):
    options = {"loop_layers": (1, 4), "fold": 2, "rank": 3}
    before = named_parameters(converted(sources / "llama", tmp_path, **options))
    overrides = {f"init.{key}": value for key, value in options.items()} | {
        "init.source": sources / "llama",
        "data.train": str(corpus),
        "data.valid_tokens": 64,
        "model.lora_rank": 3,
        "mesh.fsdp": 2,
        "mesh.tensor": 1,
        "mesh.data": 1,
    }
    for steps in (1, 2):  # The second resumes.
        model = loopjax.train("finetune:lora", tmp_path / "run", overrides | {"train.steps": steps})
    for name, value in named_parameters(model).items():
        change = abs(np.asarray(value) - np.asarray(before[name])).max()
        assert 0 < change < 1e-3 if ".lora_" in name else change < 1e-6, name


def test_the_command_reads_model_keys_as_a_config_does(sources, tmp_path, capsys):
    command = ["convert", str(sources / "llama"), "--loop-layers", "2,3", "--out", str(tmp_path)]
    for key in ("source", "out", "seed", "rank"):  # These are also arguments of the function.
        with pytest.raises(SystemExit):
            main([*command, f"--config.model.{key}=1"])
        assert f"Unknown config key 'model.{key}'" in capsys.readouterr().err
    keys = ("loops=5", "step_scale=None", "loop_norm=true", "lora_rank=2")
    main([*command, "--seed", "3", *(f"--config.model.{key}" for key in keys)])
    found = loopjax.load(tmp_path).config
    assert (found.loops, found.step_scale, found.loop_norm, found.lora_rank) == (5, None, True, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Nothing was asked for"),
        ({"fold": 4}, "does not divide the 6 layers"),
        ({"rank": 2}, "init.rank has no effect without init.fold"),
        ({"loop_layers": (2, 3), "rank": 0}, "init.rank has no effect"),
        ({"loop_layers": (2, 3), "fold_by": "mean"}, "init.fold_by has no effect"),
        ({"fold": 2, "seed": 0}, "draws no weights"),
        ({"fold": 2, "injection": "adapter", "seed": 1}, "draws no weights"),
        ({"fold": 2, "config": "lm:smoke"}, "only its cell or block is read"),
        ({"fold": 2, "gate": "mlp", "model.gate": "linear"}, "given twice"),
        ({"fold": 2, "loops": 2, "model.loops": 3}, "disagree"),
        ({"loop_layers": (2, 3), "coda": 3}, "more than the 2 layers"),
        ({"fold": 2, "width": 32}, "model.width is 32 here and 16 there"),
        ({"fold": 2, "injektion": "add"}, "Did you mean 'model.injection'"),
        ({"fold": 2, "cell": Forgetful}, "no place for these weights"),
    ],
)
def test_mistakes_are_named_and_write_nothing(sources, tmp_path, options, message):
    with pytest.raises(loopjax.UserError, match=message):
        loopjax.convert(sources / "llama", tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("family", "part"),
    [("huginn", "injection"), ("ouro", "norm after each"), ("memory", "router"), ("tmlt", "ffn")],
)
def test_what_prevents_unrolling_is_named(random_model, tmp_path, family, part):
    with pytest.raises(loopjax.UserError, match=f"cannot be unrolled.*{part}"):
        loopjax.export(random_model(family), tmp_path / "out", unroll=True)
    with pytest.raises(loopjax.UserError, match="no effect without unroll"):
        loopjax.export(random_model(family), tmp_path / "out", loops=2)


@pytest.mark.slow
def test_the_study_compares_equal_parameters(sources, tmp_path, small_run):
    overrides = {key: value for key, value in small_run.items() if not key.startswith("model.")}
    overrides |= {"init.source": str(sources / "llama"), "conditions": "drop,relaxed,retrofit"}
    results = loopjax.study("convert:smoke", tmp_path, overrides)
    drop, relaxed, retrofit = results.where(metric="block_parameters_share").values()
    assert drop == 5 / 6 and relaxed == pytest.approx(drop, abs=0.03) and retrofit > drop
    before, after = (results.where(metric=name).values() for name in ("loss_before", "loss"))
    assert before[0] == pytest.approx(before[2], abs=1e-4) and np.less(after, before).all()
    assert (tmp_path / "figures" / "healing.png").exists()
