import dataclasses
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import loopjax
from loopjax.data.tokenizer import Tokenizer
from loopjax.layers.parameters import named_parameters, with_parameters

REFERENCE = Path(__file__).parent / "reference"


@dataclasses.dataclass
class Release:
    """A model as its publisher stores it, to be altered and written to a folder."""

    config: dict
    tensors: dict

    def write(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        tensors = {key: np.ascontiguousarray(value) for key, value in self.tensors.items()}
        save_file(tensors, folder / "model.safetensors")
        return folder

    def drop(self, *parts):
        self.tensors = {k: v for k, v in self.tensors.items() if not any(p in k for p in parts)}


def _fixture(name):
    config = json.loads((REFERENCE / name / "config.json").read_text())
    return Release(config, load_file(REFERENCE / name / "model.safetensors"))


def _llama():
    release = _fixture("ouro")
    release.drop("layernorm_2", "early_exit_gate")
    for field in ("total_ut_steps", "early_exit_threshold", "auto_map", "layer_types"):
        del release.config[field]
    release.config |= {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    return release


def _gpt2():
    """Keyed as on the hub: no prefix, and a causal mask in each layer."""
    random, width, layers, vocab = np.random.default_rng(0), 16, 3, 264
    shapes = {"wte.weight": (vocab, width), "wpe.weight": (32, width)}
    sizes = {"ln_f": (width,)}
    for index in range(layers):
        sizes |= {
            f"h.{index}.ln_1": (width,),
            f"h.{index}.attn.c_attn": (width, 3 * width),
            f"h.{index}.attn.c_proj": (width, width),
            f"h.{index}.ln_2": (width,),
            f"h.{index}.mlp.c_fc": (width, 4 * width),
            f"h.{index}.mlp.c_proj": (4 * width, width),
        }
    for key, shape in sizes.items():
        shapes |= {f"{key}.weight": shape, f"{key}.bias": shape[-1:]}
    tensors = {
        key: np.float32(random.normal("ln_" in key and "weight" in key, 0.3, shape))
        for key, shape in shapes.items()
    }
    tensors |= {f"h.{i}.attn.bias": np.tri(32, dtype=bool)[None, None] for i in range(layers)}
    config = {"n_embd": width, "n_head": 2, "n_layer": layers, "n_positions": 32}
    return Release({"model_type": "gpt2", "vocab_size": vocab, **config}, tensors)


@pytest.fixture(scope="session")
def release():
    return lambda name: {"gpt2": _gpt2, "llama": _llama}.get(name, lambda: _fixture(name))()


@pytest.fixture(scope="session")
def reference():
    return REFERENCE


@pytest.fixture(scope="session")
def tokens():
    return np.random.default_rng(1).integers(0, 97, (2, 12))


@pytest.fixture(scope="session")
def assert_same_weights():
    from loopjax.layers.parameters import named_parameters

    def check(first, second):
        first, second = named_parameters(first), named_parameters(second)
        assert first.keys() == second.keys()
        for name in first:
            np.testing.assert_array_equal(first[name], second[name], err_msg=name, strict=True)

    return check


@pytest.fixture(scope="session")
def drawn_model():
    """From `model.` keys to a tiny model, none of whose weights is at a neutral value."""

    def make(**keys):
        sizes = {"vocab_size": 257, "context": 24, "width": 16, "heads": 2, "blocks": 1, "loops": 3}
        config = loopjax.ModelConfig(**sizes | keys)
        shapes = jax.eval_shape(lambda: loopjax.LoopedTransformer(config, nnx.Rngs(0)))
        rng, values = np.random.default_rng(0), {}
        for name, x in named_parameters(shapes).items():
            spread = x.shape[0] ** -0.5 if name.endswith("kernel") else 0.2
            values[name] = np.float32(
                name.endswith(".gain") + spread * rng.standard_normal(x.shape)
            )
        model = with_parameters(shapes, jax.device_put(values))
        model.tokenizer = Tokenizer.load("bytes")
        return model

    return make
