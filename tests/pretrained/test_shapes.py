"""Other shapes and options, against each family's equations in float64 NumPy."""

import math

import numpy as np
import pytest
from safetensors.numpy import load_file

import loopjax

pytestmark = pytest.mark.interpreted


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def silu(x):
    return x * sigmoid(x)


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def rms(x, eps):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + eps)


def heads(x, count):
    return x.reshape(len(x), count, -1)


def rope(x, base, adjacent=False):
    half = x.shape[-1] // 2
    a = np.s_[..., ::2] if adjacent else np.s_[..., :half]
    b = np.s_[..., 1::2] if adjacent else np.s_[..., half:]
    angles = np.arange(len(x))[:, None, None] * base ** (-np.arange(half) / half)
    turned, out = (x[a] + 1j * x[b]) * np.exp(1j * angles), np.empty_like(x)
    out[a], out[b] = turned.real, turned.imag
    return out


def attend(q, k, v):
    k, v = (np.repeat(part, q.shape[1] // part.shape[1], axis=1) for part in (k, v))
    scores = np.einsum("thd,shd->hts", q, k) / q.shape[-1] ** 0.5
    weights = softmax(np.where(np.tri(len(q), dtype=bool), scores, -np.inf))
    return np.einsum("hts,shd->thd", weights, v).reshape(len(q), -1)


class Stored:
    """The tensors under one prefix."""

    def __init__(self, tensors, prefix=""):
        self.tensors, self.prefix = tensors, prefix

    def __truediv__(self, part):
        return Stored(self.tensors, f"{self.prefix}{part}.")

    def __getitem__(self, key):
        return self.tensors[self.prefix + key].astype(np.float64)

    def get(self, key):
        return self[key] if self.prefix + key in self.tensors else 0

    def linear(self, key, x):
        return x @ self[f"{key}.weight"].T + self.get(f"{key}.bias")

    def rms(self, key, x, eps):
        return rms(x, eps) * self[f"{key}.weight"]

    def layer_norm(self, key, x, eps):
        return self.rms(key, x - x.mean(-1, keepdims=True), eps) + self[f"{key}.bias"]


def gpt2(c, w, ids):
    def dense(key, x):
        return x @ w[f"{key}.weight"] + w[f"{key}.bias"]

    def gelu_new(x):
        return x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2

    activation = gelu if c.get("activation_function") == "gelu" else gelu_new
    x, eps = w["wte.weight"][ids] + w["wpe.weight"][: len(ids)], c.get("layer_norm_epsilon", 1e-5)
    for n in range(c["n_layer"]):
        qkv = np.split(dense(f"h.{n}.attn.c_attn", w.layer_norm(f"h.{n}.ln_1", x, eps)), 3, -1)
        x = x + dense(f"h.{n}.attn.c_proj", attend(*(heads(part, c["n_head"]) for part in qkv)))
        hidden = activation(dense(f"h.{n}.mlp.c_fc", w.layer_norm(f"h.{n}.ln_2", x, eps)))
        x = x + dense(f"h.{n}.mlp.c_proj", hidden)
    head = "wte" if c.get("tie_word_embeddings", True) else "lm_head"
    return w.linear(head, w.layer_norm("ln_f", x, eps))


def ouro(c, w, ids):
    """Llama is one loop of this without the second norms."""

    def after(layer, key, update):
        return layer.rms(key, update, eps) if c["model_type"] == "ouro" else update

    x, eps, base = w["model.embed_tokens.weight"][ids], c["rms_norm_eps"], c["rope_theta"]
    for _ in range(c.get("total_ut_steps", 1)):
        for layer in (w / f"model.layers.{n}" for n in range(c["num_hidden_layers"])):
            u = layer.rms("input_layernorm", x, eps)
            q, k, v = (
                layer.linear(f"self_attn.{part}_proj", u).reshape(len(u), -1, c["head_dim"])
                for part in "qkv"
            )
            update = layer.linear("self_attn.o_proj", attend(rope(q, base), rope(k, base), v))
            x = x + after(layer, "input_layernorm_2", update)
            u = layer.rms("post_attention_layernorm", x, eps)
            hidden = silu(layer.linear("mlp.gate_proj", u)) * layer.linear("mlp.up_proj", u)
            update = layer.linear("mlp.down_proj", hidden)
            x = x + after(layer, "post_attention_layernorm_2", update)
        x = w.rms("model.norm", x, eps)
    return w.linear("model.embed_tokens" if c["tie_word_embeddings"] else "lm_head", x)


def huginn(c, w, ids):
    def stack(name, count, x):
        for block in (t / f"{name}.{n}" for n in range(count)):
            qkv = np.split(block.linear("attn.Wqkv", block.rms("norm_1", x, eps)), 3, -1)
            q, k, v = (heads(part, c["n_heads"]) for part in qkv)
            q, k = np.stack([q, k]) + block.get("attn.qk_bias")
            mixed = attend(rope(q, c["rope_base"], True), rope(k, c["rope_base"], True), v)
            x = block.rms("norm_2", x + block.linear("attn.proj", mixed), eps)
            gate, up = np.split(block.linear("mlp.fc", block.rms("norm_3", x, eps)), 2, -1)
            x = block.rms("norm_4", x + block.linear("mlp.proj", silu(gate) * up), eps)
        return x

    t, eps = w / "transformer", c["norm_eps"]
    source = stack("prelude", c["n_layers_in_prelude"], c["n_embd"] ** 0.5 * t["wte.weight"][ids])
    state = np.zeros_like(source)
    for _ in range(c["mean_recurrence"]):
        state = t.linear("adapter", np.concatenate([state, source], -1))
        state = stack("core_block", c["n_layers_in_recurrent_block"], state)
    x = stack("coda", c["n_layers_in_coda"], t.rms("ln_f", state, eps))
    return w.linear("lm_head", t.rms("ln_f", x, eps))


def loopformer(c, w, ids):
    def embed(name, value):
        angles = value * 10000 ** (-np.arange(128) / 128)
        mlp = w / f"gpt.{name}_embedder.mlp"
        return mlp.linear("2", silu(mlp.linear("0", np.r_[np.cos(angles), np.sin(angles)])))

    t, eps = w / "gpt.transformer", 2.0**-23
    x = t["wte.weight"][ids] + t["wpe.weight"][: len(ids)]
    for step in range(8):
        condition = silu(embed("time", step / 8) + embed("dt", 1 / 8))
        for block in (t / f"h.blocks.{n}" for n in range(c["n_layer"])):
            g_a, g_m, s_a, s_m = np.split(block.linear("adaLN_modulation.1", condition), 4)
            qkv = np.split(block.linear("attn.c_attn", rms(x, eps) * (1 + s_a)), 3, -1)
            mixed = attend(*(heads(part, c["n_head"]) for part in qkv))
            x = x + g_a * block.linear("attn.c_proj", mixed)
            hidden = gelu(block.linear("mlp.c_fc", rms(x, eps) * (1 + s_m)))
            x = x + g_m * block.linear("mlp.c_proj", hidden)
    return t.linear("wte", t.rms("norm_f", x, eps))


def adaptive_memory(c, w, ids):
    def recall(n, layer, y):
        shared, eps, total = w / "memory_registry", c["memory_norm_eps"], y
        for bank, rows in (("local", n), ("global", ...)):
            if c[f"num_{bank}_slots"]:
                query = shared.layer_norm("q_norm", layer.layer_norm("mem_norm", y, eps), eps)
                keys = shared.layer_norm("k_norm", shared[f"{bank}_keys"][rows], eps)
                read = softmax(query @ keys.T / c["n_embd"] ** 0.5) @ shared[f"{bank}_values"][rows]
                gate = layer / f"{bank}_mem_gate"
                total = total + sigmoid(gate.linear("gate_net", y)) * gate.linear("mem_proj", read)
        return total

    t, eps, loops = w / "transformer", c["norm_eps"], c["max_loops"]
    x = t["wte.weight"][ids]
    for n in range(c["n_layer"]):
        layer, block, y, x, left = t / f"h.{n}", t / f"h.{n}.block", x, 0, 1
        for r in range(loops):
            y, scale = recall(n, layer, y), np.log1p(np.exp(layer["loop_scales"][r]))
            u = block.rms("attention_norm", y, eps)
            q, k, v = (
                heads(block.linear(f"attn.{part}_attn", u), c[f"n_head_{count}"])
                for part, count in (("q", "q"), ("k", "kv"), ("v", "kv"))
            )
            q = block.rms("attn.q_norm", rope(q, c["rope_base"]), eps)
            k = block.rms("attn.k_norm", rope(k, c["rope_base"]), eps)
            y = y + scale * block.linear("attn.c_proj", attend(q, k, v))
            u = block.rms("ffn_norm", y, eps)
            hidden = silu(block.linear("mlp.W", u)) * block.linear("mlp.V", u)
            y = y + scale * block.linear("mlp.W_2", hidden)
            timed = np.c_[y, np.full(len(y), r / max(1, loops - 1))]
            share = left * (1 if r == loops - 1 else sigmoid(layer.linear("router.linear", timed)))
            x, left = x + share * y, left - share
    return t.linear("wte" if c["use_weight_tying"] else "lm_head", t.rms("lm_head_norm", x, eps))


def logits(name, model, tokens):
    equations = {f.__name__: f for f in (gpt2, ouro, huginn, loopformer, adaptive_memory)}
    forward = equations["ouro" if name == "llama" else name]
    return np.stack([forward(model.config, Stored(model.tensors), ids) for ids in tokens])


@pytest.mark.parametrize(
    ("name", "depth"), [("ouro", 4), ("huginn", 4), ("loopformer", 8), ("adaptive_memory", 4)]
)
def test_the_equations_are_the_authors(name, depth, release, reference):
    expected = load_file(reference / name / "expected.safetensors")
    found = logits(name, release(name), expected["input_ids"])
    np.testing.assert_allclose(found, expected[f"logits_loops_{depth}"], rtol=0, atol=1e-4)


def cut(model, parts, index):
    for key in model.tensors:
        if any(part in key for part in parts):
            model.tensors[key] = model.tensors[key][index]


def add_biases(model, *parts):
    random = np.random.default_rng(0)
    for key, value in list(model.tensors.items()):
        if value.ndim == 2 and any(part in key for part in parts):
            bias = np.float32(random.normal(0, 0.1, len(value)))
            model.tensors[key.replace("weight", "bias")] = bias


def unchanged(model):
    pass


def untied_with_exact_gelu(model):
    model.config |= {"tie_word_embeddings": False, "activation_function": "gelu"}
    model.config |= {"layer_norm_epsilon": 0.01, "n_inner": 24, "n_head": 4}
    model.tensors["lm_head.weight"] = model.tensors["wte.weight"][::-1]
    cut(model, ["c_fc"], np.s_[..., :24])
    cut(model, ["mlp.c_proj.weight"], np.s_[:24])


def grouped_narrow_and_tied(model):
    model.config |= {"num_key_value_heads": 2, "head_dim": 8, "tie_word_embeddings": True}
    model.config |= {"rms_norm_eps": 0.01, "rope_theta": 50}
    model.drop("lm_head")
    cut(model, ["q_proj"], np.s_[:32])
    cut(model, ["k_proj", "v_proj"], np.s_[:16])
    cut(model, ["o_proj"], np.s_[:, :32])


def one_key_head_and_biases(model):
    model.config |= {"num_key_value_heads": 1, "attention_bias": True, "mlp_bias": True}
    cut(model, ["k_proj", "v_proj"], np.s_[:12])
    add_biases(model, "_proj")


def untied_with_adapter_bias(model):
    model.config |= {"tie_embeddings": False, "bias": True, "qk_bias": False, "n_heads": 2}
    model.config |= {"norm_eps": 0.01, "rope_base": 50, "n_layers_in_coda": 0}
    model.tensors["lm_head.weight"] = model.tensors["lm_head.weight"][::-1]
    model.drop("qk_bias", "coda", "freqs_cis")
    add_biases(model, "adapter")


def biased(model):
    model.config |= {"bias": True, "n_head": 2}
    add_biases(model, ".attn.c_", ".mlp.c_")


def grouped_and_tied_with_local_memory(model):
    model.config |= {"n_head_kv": 2, "use_weight_tying": True, "num_global_slots": 0}
    model.config |= {"norm_eps": 0.01, "memory_norm_eps": 0.1, "rope_base": 50}
    model.drop("lm_head.weight", "global")
    cut(model, ["k_attn", "v_attn"], np.s_[:24])


def one_loop_without_memory(model):
    model.config |= {"num_local_slots": 0, "num_global_slots": 0, "max_loops": 1}
    model.drop("mem")
    cut(model, ["loop_scales"], np.s_[:1])


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("gpt2", unchanged),
        ("gpt2", untied_with_exact_gelu),
        ("llama", grouped_narrow_and_tied),
        ("llama", one_key_head_and_biases),
        ("ouro", grouped_narrow_and_tied),
        ("huginn", untied_with_adapter_bias),
        ("loopformer", biased),
        ("adaptive_memory", grouped_and_tied_with_local_memory),
        ("adaptive_memory", one_loop_without_memory),
    ],
)
def test_other_shapes(name, change, release, tokens, tmp_path):
    model = release(name)
    change(model)
    found = loopjax.load(model.write(tmp_path))(tokens).logits
    np.testing.assert_allclose(found, logits(name, model, tokens), rtol=0, atol=1e-4)
