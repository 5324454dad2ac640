"""Who sees whom, and whose keys and values an iteration reads, against plain NumPy."""

import jax
import numpy as np
import pytest
from scipy.special import softmax

import loopjax
from loopjax.data.tokenizer import Tokenizer
from loopjax.device_memory import held_bytes
from loopjax.layers.parameters import named_parameters
from loopjax.model.cost import empty_cache

pytestmark = pytest.mark.interpreted

LOOPS = 5
PLAIN = {"positions": "learned", "ffn": "relu", "heads": 1, "blocks": 2, "loops": LOOPS}


def reference(model, tokens, slot_of=lambda loop: loop, writes=lambda loop: True, prefix=0):
    """The prefix runs as one piece, and then each token alone, through all of its loops."""
    p = {name: np.asarray(x, np.float64) for name, x in named_parameters(model).items()}
    stored, logits = {}, []

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * p[f"{name}.gain"]

    for piece in [range(prefix)] * (prefix > 0) + [[at] for at in range(prefix, len(tokens))]:
        x = p["embedding"][tokens[piece]] + p["position_embedding"][piece]
        for loop, layer in np.ndindex(LOOPS, 2):
            name, held = f"groups.0.blocks.{layer}", stored.setdefault((slot_of(loop), layer), {})
            normed = norm(x, f"{name}.attention_norm")
            q, k, v = (
                normed @ p[f"{name}.attention.{n}.kernel"] for n in ("query", "key", "value")
            )
            if writes(loop):
                held |= dict(zip(piece, zip(k, v, strict=True), strict=True))
            keys, values = map(np.stack, zip(*held.values(), strict=True))
            mixed = softmax(q @ keys.T / np.sqrt(x.shape[-1]), -1) @ values
            x = x + mixed @ p[f"{name}.attention.out.kernel"]
            hidden = np.maximum(0, norm(x, f"{name}.ffn_norm") @ p[f"{name}.ffn.up.kernel"])
            x = x + hidden @ p[f"{name}.ffn.down.kernel"]
        logits += list(norm(x, "final_norm") @ p["embedding"].T)
    return np.stack(logits)


POLICIES = {
    "first": ({"cache_sharing": "first"}, {"slot_of": lambda _: 0, "writes": lambda n: n == 0}),
    "modulo": ({"cache_sharing": 2}, {"slot_of": lambda loop: loop % 2}),
    "prefix": ({"visibility": "prefix"}, {"prefix": 3}),
}


@pytest.mark.parametrize("policy", POLICIES)
def test_the_full_pass_decoding_and_exits_equal_the_reference(make_model, tokens, policy):
    settings, rule = POLICIES[policy]
    model, told = make_model(**PLAIN, **settings), {"prefix": 3} if policy == "prefix" else {}
    written = loopjax.generate(model, tokens[:, :3], 5, stop_tokens=())
    whole = np.hstack([tokens[:, :3], written])
    expected = np.stack([reference(model, row, **rule) for row in whole])
    assert abs(expected[0] - reference(model, whole[0])).max() > 0.01
    np.testing.assert_allclose(model(whole, **told).logits, expected, atol=1e-4)
    assert written == expected[:, 2:-1].argmax(-1).tolist()
    never = {"readout": "hidden_l2", "threshold": -1}
    np.testing.assert_allclose(model(whole, **told, **never).logits, expected, atol=1e-4)
    assert loopjax.check(model).findings["cache"].passed


@pytest.mark.parametrize("policy", POLICIES)
def test_tokens_that_exit_decode_as_they_score(make_model, tokens, policy):
    model = make_model(**PLAIN, **POLICIES[policy][0])
    told = {"prefix": 3} if policy == "prefix" else {}
    rule = {"readout": "hidden_l2", "threshold": 0.3}
    written = loopjax.generate(model, tokens[:, :3], 5, stop_tokens=(), return_depths=True, **rule)
    output = model(np.hstack([tokens[:, :3], [new.output for new in written]]), **told, **rule)
    assert len(np.unique(output.exit_loops)) > 1
    assert [new.output for new in written] == output.logits[:, 2:-1].argmax(-1).tolist()
    assert [new.depths for new in written] == output.exit_loops[0, :, 2:-1].tolist()


@pytest.mark.parametrize("policy", ["modulo", "prefix"])
def test_scoring_follows_the_policy(make_model, tmp_path, policy):
    settings, rule = POLICIES[policy]
    model = make_model(**PLAIN, **settings, vocab_size=257)
    model.tokenizer, texts, nats = Tokenizer.load("bytes"), ["a b cd", "a b ce"], []
    (tmp_path / "x.jsonl").write_text("".join(f'{{"text": "{text}"}}\n' for text in texts))
    rows = loopjax.evaluate(model, {"lambada": tmp_path / "x.jsonl"})
    for ids in (np.array(list(text.encode())) for text in texts):
        chances = softmax(reference(model, ids[:-1], **rule), -1)[np.arange(5), ids[1:]]
        nats.append(-np.log(chances[2:]).sum())
    [found] = (row["value"] for row in rows if row["metric"] == "perplexity")
    assert found == pytest.approx(np.exp(np.mean(nats)), rel=1e-3)


def test_bidirectional_attention_sees_everything_and_writes_nothing(make_model, tokens):
    model = make_model(**PLAIN, visibility="bidirectional")
    expected = reference(model, tokens[0], prefix=tokens.shape[1])
    np.testing.assert_allclose(model(tokens).logits[0], expected, atol=1e-4)
    with pytest.raises(loopjax.UserError, match="neither write nor score"):
        loopjax.generate(model, [[1]], 1)


def test_each_cache_is_as_much_smaller_as_it_should_be():
    def size(sharing):
        config = loopjax.ModelConfig(vocab_size=9, blocks=3, cache_sharing=sharing)
        return held_bytes(jax.eval_shape(lambda: empty_cache(config, 2, 16, 8)))

    one_iteration = 2 * 3 * 2 * 16 * 128 * 4  # keys and values, layers, rows, tokens, width, bytes
    sizes = {sharing: size(sharing) / one_iteration for sharing in ("none", "first", 1, 3, 20)}
    assert sizes == {"none": 8, "first": 1, 1: 1, 3: 3, 20: 8}


def test_a_saved_model_takes_a_budget_as_it_is_loaded(make_model, tokens, tmp_path):
    loopjax.export(make_model(**PLAIN), tmp_path / "model")
    model = loopjax.load(tmp_path / "model", cache_sharing=2)
    expected = reference(model, tokens[0], **POLICIES["modulo"][1])
    np.testing.assert_allclose(model(tokens).logits[0], expected, atol=1e-4)
    with pytest.raises(loopjax.UserError, match="no edit, observer"):
        model(tokens, observe=loopjax.Trace())
    with pytest.raises(loopjax.UserError, match="prefix has no effect"):
        model(tokens, prefix=2)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.cache_sharing": 2}, "inference only"),
        ({"model.cache_sharing": 0}, "at least 1"),
        ({"model.cache_sharing": "latest"}, "one of 'none', 'first', 'last' or a whole number"),
        ({"model.visibility": "bidirectional"}, "would let it see"),
    ],
)
def test_a_policy_that_cannot_train_is_refused(small_run, tmp_path, overrides, message):
    with pytest.raises(loopjax.UserError, match=message):
        loopjax.train("lm:smoke", tmp_path, small_run | overrides)


def test_a_tasks_entries_are_data_whatever_their_names(make_model, tokens):
    model, plan = make_model(injection="add", state_std=1.0), loopjax.Plan.fixed(2)
    names = ("mask", "state", "keys", "exit", "stops", "live", "decide_at", "prefix")
    batch = {"inputs": tokens} | dict.fromkeys(names, np.zeros(tokens.shape, bool))
    np.testing.assert_allclose(
        model.run(batch, plan).state, model(tokens, loops=2).state, atol=1e-5
    )
