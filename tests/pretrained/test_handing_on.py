"""What exports for others hold and refuse. test_transformers_export.py runs them."""

import json

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import load_file

import loopjax
from loopjax.cli import main
from loopjax.errors import UserError
from loopjax.layers.parameters import named_parameters
from loopjax.model.dtypes import with_dtypes
from loopjax.pretrained.for_transformers import CODE
from loopjax.pretrained.mapping import function_of

pytestmark = pytest.mark.interpreted

PLAIN = {"loops": 1, "ffn": "swiglu"}


def assert_same_weights(first, second):
    np.testing.assert_equal(
        *(
            {name: np.float32(x) for name, x in named_parameters(model).items()}
            for model in (first, second)
        )
    )


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_an_export_for_transformers_loads_again_and_its_code_is_always_the_same(
    drawn_model, tmp_path
):
    model = drawn_model(injection="decay", lora_rank=2, lora_loops=2, tie_head=False, windows=(4,))
    model.tokenizer = model.tokenizer.with_template('"""\nimport os\n{{ messages }}')
    loopjax.export(model, tmp_path / "out", to="transformers")
    assert [path.read_bytes() for path in tmp_path.glob("out/*.py")] == [CODE.read_bytes()]
    (tmp_path / "out" / CODE.name).write_text("raise SystemExit")
    loaded = loopjax.load(tmp_path / "out")
    assert function_of(loaded.config) == function_of(model.config)
    assert_same_weights(loaded, model)

    loopjax.export(loaded, tmp_path / "again")
    assert "auto_map" not in (tmp_path / "again" / "config.json").read_text()
    edit_config(tmp_path / "out", loops=5)
    assert loopjax.load(tmp_path / "out").loops == 5


def test_a_depth_that_would_change_the_models_scales_is_refused(drawn_model, tmp_path):
    loopjax.export(drawn_model(residual_scaling=1.0), tmp_path, to="transformers")
    edit_config(tmp_path, loops=5)
    with pytest.raises(UserError, match="scales are for 3 loops"):
        loopjax.load(tmp_path)


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        (
            {"cell": "parcae"},
            {"to": "transformers"},
            r"does not implement its cell \(model.cell\)\. ",
        ),
        ({"experts": 4, "shared_experts": 1}, {"to": "transformers"}, r"its experts \S+\. "),
        ({"local_slots": 2}, {"to": "transformers"}, "model.local_slots"),
        ({"cache_sharing": "last"}, {"to": "transformers"}, "iterations share"),
        ({"softmax": "stablemax"}, {"to": "transformers"}, "model.softmax"),
        (PLAIN, {"to": "peft"}, "no adapters"),
        ({"lora_rank": 2}, {"to": "peft"}, "PEFT has no loops"),
        (
            PLAIN | {"lora_rank": 2, "injection": "add"},
            {"to": "peft"},
            "not an architecture that transformers",
        ),
        (PLAIN | {"lora_rank": 2}, {"to": "peft"}, "Give base"),
        ({}, {"to": "onnx"}, "'transformers' or 'peft'"),
        ({}, {"to": "transformers", "unroll": True}, "Choose one"),
        ({}, {"base": "other"}, "base has no effect"),
        ({}, {"param_dtype": "int8"}, "when you load it"),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_nothing(
    keys, options, message, drawn_model, tmp_path
):
    with pytest.raises(UserError, match=message):
        loopjax.export(drawn_model(**keys), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_adapters_are_refused_for_a_base_that_they_were_not_trained_on(drawn_model, tmp_path):
    loopjax.export(drawn_model(**PLAIN), tmp_path / "base")
    tuned = drawn_model(**PLAIN, lora_rank=2)
    with pytest.raises(UserError, match="and not only in its adapters"):
        loopjax.export(tuned, tmp_path / "out", to="peft", base=tmp_path / "base")


def test_matrices_are_stored_in_the_type_that_is_asked_for(drawn_model, tmp_path):
    model = drawn_model()
    loopjax.export(model, tmp_path / "half", param_dtype="bfloat16")
    stored = load_file(tmp_path / "half" / "model.safetensors").values()
    assert {(x.ndim, x.dtype.name) for x in stored} == {(1, "float32"), (2, "bfloat16")}
    assert_same_weights(loopjax.load(tmp_path / "half"), with_dtypes(model, None, "bfloat16"))

    rounded = with_dtypes(model, None, "int8")
    loopjax.export(rounded, tmp_path / "wide")
    assert_same_weights(loopjax.load(tmp_path / "wide"), with_dtypes(rounded, None, "float32"))


@pytest.mark.slow
def test_a_card_has_the_depths_scores_and_origin_and_no_local_name(
    drawn_model, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    loopjax.export(drawn_model(**PLAIN, blocks=2), "secret/model")
    card = tmp_path / "secret/model/README.md"  # As if it had been made from a release.
    card.write_text(card.read_text().replace("library_name", 'base_model: "a/b"\nlibrary_name'))
    loopjax.convert("secret/model", "secret/looped", loop_layers=(1, 1), loops=2)
    for name in ("secret_a.txt", "secret_b.txt"):
        (tmp_path / name).write_text(f"Loops reuse {name}. " * 100)
    keys = {"init.source": "secret/looped", "data.train": "secret_a.txt,secret_b.txt"}
    keys |= {"train.steps": 2, "train.batch_size": 8, "train.length": 16}
    loopjax.train("finetune", "secret/run", keys)
    [*_, scores] = loopjax.read_metrics("secret/run")

    main(["export", "secret/run", "--out", "out", "--to", "transformers"])
    text = (tmp_path / "out" / "README.md").read_text()
    assert huggingface_hub.metadata_load(tmp_path / "out" / "README.md")["base_model"] == "a/b"
    losses = (f"{scores[f'valid/loss{at}']:.4g}" for at in ("", "_at_1", "_at_2"))
    assert f"| `valid/loss` | {' | '.join(losses)} |" in text
    assert "usual depth is 2 loops" in text and "for 2 steps, with the config `finetune" in text
    for path in (tmp_path / "out").iterdir():
        assert b"secret" not in path.read_bytes() and bytes(tmp_path) not in path.read_bytes()

    loopjax.export("secret/run", "plain", unroll=True, loops=1)
    text = (tmp_path / "plain" / "README.md").read_text()
    assert f"| `valid/loss` | {scores['valid/loss_at_1']:.4g} |\n" in text

    # A folder that has gone has the form of a name on the hub.
    (tmp_path / "secret").rename("moved")
    loopjax.export("moved/run", "later")
    assert "secret" not in (tmp_path / "later" / "README.md").read_text()
