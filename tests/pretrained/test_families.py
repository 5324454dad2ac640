"""What the reference outputs cannot show of Parcae, HRM-Text, MoR, retrofits and Nanbeige."""

import json

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import loopjax
from loopjax.config.run import parse_config
from loopjax.families.nanbeige.checkpoint import Nanbeige
from loopjax.layers.parameters import count_parameters
from loopjax.pretrained.loading import model_settings, open_model

pytestmark = pytest.mark.interpreted


@pytest.fixture
def altered(reference, tmp_path):
    def write(name, change=lambda fields, tensors: None, **new):
        fields = json.loads((reference / name / "config.json").read_text()) | new
        change(fields, tensors := load_file(reference / name / "model.safetensors"))
        (tmp_path / "config.json").write_text(json.dumps(fields))
        save_file(tensors, tmp_path / "model.safetensors")
        return tmp_path

    return write


@pytest.mark.parametrize(
    ("name", "published", "digits"),
    [("parcae", 144e6, -6), ("nanbeige", 4e9, -9)],
)
def test_a_recipe_has_its_published_size(name, published, digits):
    run = parse_config(loopjax.load_config(f"{name}:paper"))
    count = count_parameters(jax.eval_shape(lambda: run.make_network(nnx.Rngs(0))))
    assert round(count, digits) == published


def test_parcae_with_an_odd_depth_uses_only_the_tables_that_have_a_gate(altered):
    def with_one_coda_layer(fields, tensors):
        for key in [key for key in tensors if "coda.1" in key or key.startswith("value_embeds")]:
            del tensors[key]
        tensors |= {f"value_embeds.{n}.weight": np.ones((97, 48), "f") for n in (0, 2, 4)}

    # Tables are now on even layers, and gates still on odd ones.
    assert (
        open_model(altered("parcae", with_one_coda_layer, n_layers_in_coda=1)).settings.value_tables
        == ()
    )
    assert model_settings(altered("parcae")).value_tables == (1, 3, 5)


@pytest.mark.parametrize("layers", [2, 4, 16], ids=["one stack", "both", "passes"])
def test_hrm_text_is_read_as_its_authors_export_it(layers, altered, reference):
    def as_exported(fields, tensors):
        del fields["num_layers_per_stack"], fields["rope_parameters"]

    folder = altered("hrm_text", as_exported, num_hidden_layers=layers, rope_theta=1e4)
    assert open_model(folder).settings == model_settings(reference / "hrm_text")
    assert model_settings(folder).blocks == 2


def test_hrm_text_with_another_number_of_layers_is_refused(altered):
    with pytest.raises(loopjax.UserError, match=r"missing: model.L_module.layers.2"):
        open_model(altered("hrm_text", num_layers_per_stack=None, num_hidden_layers=3))


def test_hrm_texts_embedding_scale_follows_from_its_first_weights(altered):
    folder = altered("hrm_text", embedding_scale=None)
    assert open_model(folder).settings.embedding_scale == pytest.approx(48**0.5)


SIZES = ("vocab_size", "block_size", "n_embd", "intermediate_dim", "n_layer", "bias")


def without(*names):
    return lambda fields, tensors: [fields.pop(name) for name in names]


@pytest.mark.parametrize("names", [*((name,) for name in SIZES), SIZES])
def test_loopformers_tensors_show_the_sizes_that_its_config_leaves_out(names, altered):
    stated = model_settings(altered("loopformer", n_head=3))  # 3 does not divide the default width
    folder = altered("loopformer", without(*names), n_head=3)
    assert open_model(folder).settings == model_settings(folder) == stated


def test_loopformers_heads_are_stated_or_else_the_authors_default(altered, tmp_path):
    with pytest.raises(loopjax.UserError, match="n_head is missing"):
        open_model(altered("loopformer", without("n_head")))
    folder = altered("loopformer", without("n_head"), num_attention_heads=6)
    assert open_model(folder).settings.heads == 6

    def doubled(fields, tensors):
        without("n_head", *SIZES)(fields, tensors)
        for key, value in tensors.items():
            shape = [size * 2 if size % 48 == 0 else size for size in value.shape]
            tensors[key] = np.zeros(shape, "f")

    settings = open_model(altered("loopformer", doubled)).settings
    assert (settings.width, settings.heads, settings.blocks) == (96, 32, 2)


def test_a_size_that_loopformers_config_states_is_never_overruled(altered):
    with pytest.raises(loopjax.UserError, match="do not match its config"):
        open_model(altered("loopformer", n_layer=1))


def test_the_tensors_tell_huginn_from_a_retrofitted_model(altered):
    assert open_model(altered("huginn", rope_theta=5.0)).settings.norm_placement == "sandwich_sum"


def untie(fields, tensors):
    tensors["model.layers.2.block.0.self_attn.q_proj.weight"] *= 2


def as_olmo(fields, tensors):
    tensors["transformer.coda.0.attn.q_norm.weight"] = np.ones(48, "f")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("mor_expert", untie, "should share their weights"),
        ("mor_expert", lambda f, _: f.pop("mor"), "Copy the sections"),
        ("mor_expert", lambda f, _: f["mor"].update(capacity="1;0.5"), "numbers with commas"),
        ("mor_token", lambda f, _: f["mor"]["token"].update(balancing="loss_free"), "balancing"),
        ("mor_token", lambda f, _: f["kv_sharing"].update(update_cache=True), "update_cache"),
        ("parcae", lambda f, _: f.update(recurrent_embedding_dimension=24), "dimension is 24"),
        ("parcae", lambda f, _: f.update(init_strategy="takase"), "init_strategy"),
        ("retrofit_llama", as_olmo, "as OLMo's do"),
    ],
)
def test_a_form_that_is_not_implemented_is_refused(name, change, message, altered):
    with pytest.raises(loopjax.UserError, match=message):
        open_model(altered(name, change))


@pytest.mark.parametrize("skips_norm", [False, True])
def test_nanbeige_runs_a_llama_twice_with_its_final_norm_between(
    skips_norm, random_model, tmp_path
):
    llama, tokens = random_model("llama"), np.arange(6)[None]
    loopjax.export(llama, tmp_path)
    fields = json.loads((tmp_path / "config.json").read_text())
    fields |= {"model_type": "nanbeige", "num_loops": 2, "skip_loop_final_norm": skips_norm}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    first = llama(tokens).state
    twice = llama(tokens, state=first if skips_norm else llama.final_norm(first)).logits
    np.testing.assert_allclose(loopjax.load(tmp_path)(tokens).logits, twice, atol=1e-4)
    with pytest.raises(loopjax.UserError, match="enable_mhc is true"):
        Nanbeige().read(fields | {"enable_mhc": True})
