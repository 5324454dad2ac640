"""Tiny random Dory models against transformers, where PyTorch is installed.

Run as a script, it writes the fixtures of test_dory.py.
"""

import json
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file, save_file

import loopjax

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.interpreted

SLIDING, FULL = "sliding_attention", "full_attention"
FIXTURE = {
    "vocab_size": 37,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 6,
    "num_hidden_layers": 5,
    "n_input_layers": 2,
    "n_output_layers": 1,
    "sliding_window": 5,
    "max_position_embeddings": 128,
    "ngpt_alpha_init": 0.25,
}
SIZES = {
    "fixture": FIXTURE,
    "tied_and_all_looped": FIXTURE
    | {"n_input_layers": 0, "n_output_layers": 0, "tie_word_embeddings": True, "head_dim": 16},
    "other_layers": FIXTURE
    | {
        "hidden_size": 40,
        "num_attention_heads": 3,
        "num_key_value_heads": 3,
        "n_input_layers": 1,
        "n_recurrent_loops": 3,
        "initializer_range": 0.05,
        "sliding_window": 2,
        "layer_types": [FULL, SLIDING, FULL, FULL, SLIDING],
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": 30.0},
            FULL: {"rope_type": "default", "rope_theta": 500.0},
        },
    },
}
TOKENS = np.random.default_rng(0).integers(0, 37, (2, 20))
PROMPT, DEPTHS, MODES = 8, (1, 2, 4), {"per_loop": "none", "last_loop": "last"}


def random_model(sizes):
    """No scale is left at its first value, some are negative, and logits are of the size of 1."""
    torch.manual_seed(0)
    model = transformers.DoryForCausalLM(transformers.DoryConfig(**sizes)).eval()
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape)
        if weight.ndim == 1:
            weight.data *= (1 + 0.3 * noise) * torch.randn(weight.shape).add(1).sign()
        else:  # Larger matrices would amplify rounding.
            weight.data = noise * (weight.shape[1] ** -0.5 if ".layers." in name else 1)
    return model


def as_released(saved, out):
    """With attention and feed-forward as separate layers, which `save_pretrained` cannot write."""
    halves = {"self_attn": (0, "mixer"), "lambda_1": (0, "attn_alpha")}
    halves |= {"mlp": (1, "mixer"), "lambda_2": (1, "mlp_alpha")}

    def renamed(found):
        half, name = halves[found[2]]
        return f"layers.{2 * int(found[1]) + half}.{name}"

    tensors = load_file(saved / "model.safetensors")
    tensors = {re.sub(r"layers\.(\d+)\.(\w+)", renamed, key): x for key, x in tensors.items()}
    out.mkdir(exist_ok=True)
    save_file(tensors, out / "model.safetensors", metadata={"format": "pt"})
    (out / "config.json").write_text((saved / "config.json").read_text())
    return out


def their_model(folder, **changes):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **changes
    )
    assert not any(report.values()), report
    return model.eval()


@torch.no_grad()
def their_logits(model, prompt=TOKENS.shape[1]):
    """The prompt at once, and then one token at a time."""
    tokens, cache, logits = torch.tensor(TOKENS), None, []
    for part in (tokens[:, :prompt], *tokens[:, prompt:].unbind(1)):
        output = model(part.reshape(len(tokens), -1), cache=cache, use_cache=True)
        cache = output.cache
        logits.append(output.logits)
    return torch.cat(logits, 1).numpy()


@torch.no_grad()
def their_answers(model):
    options = {"max_new_tokens": 12, "do_sample": False, "return_dict_in_generate": True}
    output = model.generate(torch.tensor(TOKENS[:, :PROMPT]), output_logits=True, **options)
    tokens, chances = output.sequences[:, PROMPT:], torch.stack(output.logits, 1).log_softmax(-1)
    return tokens.numpy(), chances.gather(2, tokens[..., None])[..., 0].numpy()


@pytest.fixture(scope="module", params=SIZES)
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model = random_model(SIZES[request.param])
    model.save_pretrained(folder / "paired")
    model.save_pretrained(folder / "inner", save_original_format=False)
    as_released(folder / "paired", folder / "released")
    return folder


@pytest.mark.parametrize("layout", ["released", "paired", "inner"])
def test_logits_match_at_several_depths(saved, layout, record_property):
    ours = loopjax.load(saved / layout)
    for loops in DEPTHS:
        expected = their_logits(their_model(saved / layout, n_recurrent_loops=loops))
        found = ours(TOKENS, plan=loopjax.Plan.fixed(loops, max(DEPTHS))).logits
        record_property("largest_error", float(abs(found - expected).max()))
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("mode", MODES)
def test_generation_matches_in_both_cache_modes(saved, mode, record_property):
    ours = loopjax.load(saved / "released", cache_sharing=MODES[mode])
    engine = loopjax.Engine(ours, batch_size=2, max_length=64, max_loops=max(DEPTHS))
    for loops in DEPTHS:
        changes = {"n_recurrent_loops": loops, "recurrent_kv_cache_mode": mode}
        tokens, chances = their_answers(their_model(saved / "released", **changes))
        requests = [engine.submit(row[:PROMPT].tolist(), 12, loops=loops) for row in TOKENS]
        while engine.unfinished:
            engine.step(None)
        assert [list(request.tokens) for request in requests] == tokens.tolist()
        found = np.array([request.log_probs for request in requests])
        record_property("largest_error", float(abs(found - chances).max()))
        np.testing.assert_allclose(found, chances, rtol=0, atol=1e-4)


def test_transformers_loads_an_export_with_its_cache_mode(saved, tmp_path):
    ours = loopjax.load(saved / "paired", cache_sharing="last")
    loopjax.export(ours, tmp_path)
    expected = their_logits(their_model(tmp_path), PROMPT)
    assert abs(expected - their_logits(their_model(saved / "paired"), PROMPT)).max() > 0.01
    np.testing.assert_allclose(ours(TOKENS, prefix=PROMPT).logits, expected, rtol=0, atol=1e-4)


def record(folder):
    with tempfile.TemporaryDirectory() as saved:
        random_model(FIXTURE).save_pretrained(saved)
        as_released(Path(saved), folder)
        paired = sorted(load_file(Path(saved, "model.safetensors")))
    (folder / "paired_keys.json").write_text(json.dumps(paired, indent=0) + "\n")
    expected = {"input_ids": TOKENS}
    for loops in DEPTHS:
        for mode in MODES:
            model = their_model(folder, n_recurrent_loops=loops, recurrent_kv_cache_mode=mode)
            expected[f"logits_{mode}_{loops}"] = their_logits(model, PROMPT)
            answers = their_answers(model)
            expected[f"tokens_{mode}_{loops}"], expected[f"log_probs_{mode}_{loops}"] = answers
    expected = {key: np.ascontiguousarray(x) for key, x in expected.items()}
    save_file(expected, folder / "expected.safetensors")


if __name__ == "__main__":
    record(Path(__file__).parent / "reference" / "dory")
