"""Real exits, against a slow and obvious implementation and against recorded trajectories."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy.special import expit, softmax
from scipy.stats import entropy

import loopjax
from loopjax.halting import early_exit
from loopjax.halting.readouts import READOUTS
from loopjax.halting.tiles import over_strips

pytestmark = pytest.mark.interpreted

TOKENS = np.random.default_rng(0).integers(0, 256, (5, 11)).astype(np.int32)
LOOPS = 4


@pytest.fixture(autouse=True, scope="module")
def small_tiles():
    """Neither divides the batch, so tiles of both kinds are gathered and padded."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(early_exit, "CPU_TILE", early_exit.Tile(8, 8, 4))
        yield


@jax.jit
def apply_block(model, block, x):
    return block(x[None], model.context({"inputs": x[None]}), None)[0][0]


def slow_exits(model, tokens, stops):
    """Token by token. Each layer sees the inputs that earlier tokens gave it at their last loop."""
    config, [group], history = model.config, model.groups, []
    adapts = config.injection == "adapter"

    def through(blocks, x, name, loop=1):
        for layer, block in enumerate(blocks):
            history[-1].setdefault((name, layer), []).append(x)
            seen = np.zeros((TOKENS.shape[1], config.width), np.float32)
            for position, token in enumerate(history):
                seen[position] = token[name, layer][:loop][-1]
            x = np.asarray(apply_block(model, block, seen))[len(history) - 1]
        return x

    def logits_of(x, name, loop=1):
        if config.coda:
            x = model.final_norm(through(model.coda, model.final_norm(x), name, loop))
        return np.asarray(model.logits(x))

    depths, logits = [], []
    for token in tokens:
        history.append({})
        source = through(model.prelude, np.asarray(model.embedding[...])[token], "prelude")
        x, run = np.zeros_like(source) if adapts else source, []
        for loop in range(1, LOOPS + 1):
            x = group.adapter(np.concatenate([x, source])) if adapts else x
            x = through(group.blocks, x, "loop", loop)
            x = np.asarray(model.final_norm(x)) if config.loop_norm else x
            halt = expit(float(group.gate(x)[0])) if config.gate != "none" else 0
            run.append({"x": x, "p": softmax(logits_of(x, "probe", loop)), "halt": halt})
            if stops(run):
                break
        depths.append(len(run))
        logits.append(logits_of(x, "coda"))
    return depths, np.stack(logits)


def moved(run):
    return np.linalg.norm(run[-1]["x"] - run[-2]["x"]) / np.linalg.norm(run[-1]["x"])


OBVIOUS = {
    "gate": lambda run, t: 1 - np.prod([1 - step["halt"] for step in run]) >= t,
    "entropy": lambda run, t: entropy(run[-1]["p"]) <= t,
    "kl": lambda run, t: len(run) > 1 and entropy(run[-1]["p"], run[-2]["p"]) <= t,
    "hidden_l2": lambda run, t: len(run) > 1 and moved(run) <= t,
}
CASES = [("ouro", "gate"), ("ouro", "entropy"), ("huginn", "kl"), ("huginn", "hidden_l2")]
DELAYS = {"entropy": 1}


def splitting_threshold(model, readout):
    scores = loopjax.record(model, TOKENS, TOKENS, loops=LOOPS).scores[readout]
    return float(np.median(scores[1]) * 1.001)


@pytest.mark.parametrize(("name", "readout"), CASES)
def test_the_exit_form_and_decoding_equal_the_obvious_implementation(random_model, name, readout):
    model = random_model(name)
    rule = {"loops": LOOPS, "readout": readout, "threshold": splitting_threshold(model, readout)}
    delay = rule["delay"] = DELAYS.get(readout, 0)

    def stops(run):
        return len(run) > delay and OBVIOUS[readout](run[: len(run) - delay], rule["threshold"])

    prompts = [TOKENS[0, :6].tolist(), TOKENS[1, :1].tolist()]
    written = loopjax.generate(model, prompts, 5, stop_tokens=(), return_depths=True, **rule)
    tokens = TOKENS.copy()
    for row, (prompt, new) in enumerate(zip(prompts, written, strict=True)):
        tokens[row, : len(prompt) + 5] = prompt + new.output
    output = model(tokens, **rule)
    assert len(np.unique(output.exit_loops)) > 1

    for row in (0, 1, 4):
        depths, logits = slow_exits(model, tokens[row], stops)
        assert output.exit_loops[0, row].tolist() == depths
        np.testing.assert_allclose(output.logits[row], logits, atol=2e-4)
        if row < len(prompts):
            decoded = slice(len(prompts[row]) - 1, len(prompts[row]) + 4)
            assert written[row].output == logits[decoded].argmax(-1).tolist()
            assert written[row].depths == depths[decoded]


def test_speculation_changes_neither_tokens_nor_depths(random_model):
    model = random_model("ouro")
    rule = {"loops": LOOPS, "readout": "gate", "threshold": splitting_threshold(model, "gate")}
    plain, drafted = (
        loopjax.generate(model, TOKENS[:2, :6], 12, return_depths=True, speculate=depth, **rule)
        for depth in (None, 1)
    )
    assert drafted == plain


def test_a_model_that_reads_its_iteration_decodes_as_it_scores(random_model):
    model = random_model("tmlt")
    threshold = splitting_threshold(model, "entropy")
    rule = {"loops": LOOPS, "readout": "entropy", "threshold": threshold}
    options = {"stop_tokens": (), "return_depths": True, "speculate": 1}
    written = loopjax.generate(model, TOKENS[:2, :3], 8, **options, **rule)
    output = model(np.hstack([TOKENS[:2, :3], [new.output for new in written]]), **rule)
    assert [new.output for new in written] == output.logits[:, 2:-1].argmax(-1).tolist()
    assert [new.depths for new in written] == output.exit_loops[0, :, 2:-1].tolist()
    assert len(np.unique(output.exit_loops[0, :, 2:-1])) > 1


def surprise(now, before):
    return -abs(now.logits - before.logits).max(-1) - before.state[..., 0]


@pytest.mark.parametrize("readout", [*READOUTS, surprise])
def test_rows_exit_where_the_recorded_trajectory_says(random_model, readout):
    model, name = random_model("ouro"), getattr(readout, "__name__", readout)
    at = np.array([10, 3, 0, 7, 10])
    every = [*READOUTS, surprise]
    recorded = loopjax.record(model, TOKENS, TOKENS, loops=LOOPS, decide_at=at, readouts=every)
    by_loop = np.stack([model(TOKENS, loops=loops).logits for loops in range(1, LOOPS + 1)])
    seen = set()
    for threshold, _, _ in recorded.sweep(name, 5):
        output = model(TOKENS, loops=LOOPS, readout=readout, threshold=threshold, decide_at=at)
        exits = recorded.exits(name, threshold)
        np.testing.assert_array_equal(output.exit_loops[0], exits[:, None].repeat(11, 1))
        np.testing.assert_allclose(output.logits, by_loop[exits - 1, np.arange(5)], atol=1e-4)
        seen.update(exits)
    assert len(seen) >= 3


def test_recorded_scores_follow_their_definitions(random_model):
    model = random_model("ouro")
    targets = np.asarray(model(TOKENS, loops=2).logits).argmax(-1)
    recorded = loopjax.record(model, TOKENS, targets, loops=LOOPS)
    output = model(TOKENS, loops=LOOPS, observe=loopjax.Trace())
    x = np.asarray(output.observed, np.float64).reshape(LOOPS, 55, -1)
    z = x @ np.asarray(model.head.kernel[...])
    p, norm = softmax(z, -1), np.linalg.norm(x, axis=-1)
    ranked = np.sort(p)
    stopped = loopjax.exit_distribution(output.gate_logits[0]).cumsum(-1).reshape(55, LOOPS).T
    expected = {
        "entropy": entropy(p, axis=-1),
        "top1": ranked[..., -1],
        "margin": ranked[..., -1] - ranked[..., -2],
        "kl": entropy(p[1:], p[:-1], axis=-1),
        "logit_change": np.diff(z, axis=0).std(-1),
        "hidden_l2": np.linalg.norm(np.diff(x, axis=0), axis=-1) / norm[1:],
        "hidden_cosine": 1 - (x[1:] * x[:-1]).sum(-1) / norm[1:] / norm[:-1],
    }
    for name, values in expected.items():
        np.testing.assert_allclose(recorded.scores[name][-len(values) :], values, atol=1e-4)
    np.testing.assert_allclose(recorded.scores["gate"][:-1], stopped[:-1], atol=1e-5)
    np.testing.assert_array_equal(recorded.right, z.argmax(-1) == targets.ravel())


@pytest.mark.slow
def test_a_router_stops_each_layer_and_the_last_iteration_takes_the_rest(random_model):
    model = random_model("memory")
    never = model(TOKENS, readout="gate", threshold=2)
    np.testing.assert_allclose(never.logits, model(TOKENS).logits, atol=1e-4)
    at_once = model(TOKENS, readout="gate", threshold=0)
    np.testing.assert_allclose(at_once.logits, model(TOKENS, loops=1).logits, atol=1e-4)

    rule = {"readout": "gate", "threshold": 0.6}
    [new] = loopjax.generate(model, TOKENS[:1, :6], 5, stop_tokens=(), return_depths=True, **rule)
    output = model(np.array([[*TOKENS[0, :6], *new.output]] * 5), **rule)
    assert len(np.unique(output.exit_loops)) > 1
    assert new.output == output.logits[0, 5:10].argmax(-1).tolist()
    assert new.depths == output.exit_loops[:, 0, 5:10].mean(0).tolist()


def test_segments_stay_apart(random_model):
    model, segments = random_model("ouro"), np.tile(np.arange(11) >= 5, (5, 1)).astype(np.int32)
    rule = {"loops": LOOPS, "readout": "gate", "threshold": splitting_threshold(model, "gate")}
    packed, alone = model(TOKENS, segments=segments, **rule), model(np.roll(TOKENS, -5, 1), **rule)
    np.testing.assert_allclose(packed.logits[:, 5:], alone.logits[:, :6], atol=2e-4)


def test_finished_rows_and_tokens_cost_no_further_work(random_model):
    tiles = []

    def by_first_feature(now, before):
        jax.debug.callback(lambda x: tiles.append(x.size), now.stopped)
        return now.state[..., 0]

    model = random_model("ouro")
    # A tile is one whole row, or eight tokens of which some may be idle.
    for decide_at, idle in ((-1, 1e-6), (None, 0.25)):
        work = {}
        for threshold in (np.inf, 0.0):
            tiles.clear()
            rule = {"readout": by_first_feature, "threshold": threshold, "decide_at": decide_at}
            depths = np.asarray(model(TOKENS, loops=LOOPS, **rule).exit_loops)
            jax.effects_barrier()
            work[threshold] = sum(tiles)
        assert depths.min() == 1 and depths.max() == LOOPS
        assert work[0.0] / work[np.inf] <= depths.mean() / LOOPS + idle < 1


def test_a_row_with_much_work_fills_tiles_by_itself_from_left_to_right():
    work = np.zeros((4, 24), bool)
    work[2, 2:], work[0, 5] = True, True

    def stamp(tiles, own_rows, count, rows):
        return jnp.where(own_rows == rows[:, None], count + 1, -1), count + 1

    own_rows, unseen = np.arange(4).repeat(24).reshape(4, 24), np.zeros((4, 24), np.int32)
    run = jax.jit(lambda *given: over_strips(stamp, *given, (4, 3)))
    tiles, count = run(unseen, own_rows, 0, work)
    assert count == 3  # Eight strips and one, where a strip from each row would take eight tiles.
    assert ((tiles > 0) == work).all() and (tiles >= 0).all() and (np.diff(tiles[2]) >= 0).all()


def test_routed_prompts_that_are_read_in_strips_decode_as_they_score():
    config = loopjax.ModelConfig(257, context=32, width=16, blocks=1, loops=3, cell="mor_token")
    model = loopjax.LoopedTransformer(config, nnx.Rngs(0))
    prompts = [TOKENS[row, :length].tolist() for row, length in enumerate((9, 2, 11, 5))]
    options = {"stop_tokens": (), "return_log_probs": True}
    written = loopjax.generate(model, prompts, 2, **options)
    tokens = [(p + new.output + [0] * 9)[:13] for p, new in zip(prompts, written, strict=True)]
    log_probs = np.asarray(jax.nn.log_softmax(model(tokens).logits))
    for row, (prompt, new) in enumerate(zip(prompts, written, strict=True)):
        expected = log_probs[row, len(prompt) + np.arange(-1, 1), new.output]
        np.testing.assert_allclose(new.log_probs, expected, atol=2e-4)
    assert len({depth for new in written for depth in new.depths}) > 1


@pytest.mark.parametrize("mesh", [(1, 1, 1), (2, 2, 2)])
def test_evaluation_scores_packed_requests_as_the_exit_form_does(random_model, mesh, tmp_path):
    plain, path = random_model("ouro"), tmp_path / "lambada.jsonl"
    texts = ["the cat sat", "the cat ran", "a dog sat on it", "the end"]
    path.write_text("".join(f'{{"text": "{text}"}}\n' for text in texts))
    rule = {"loops": LOOPS, "readout": "gate", "threshold": splitting_threshold(plain, "gate")}
    rows = loopjax.evaluate(random_model("ouro", mesh), {"lambada": path}, **rule)
    found = {row["metric"]: row["value"] for row in rows}

    nats, depths, scored = [], [], []
    for text in texts:
        ids, count = plain.tokenizer.encode(text), len(text) - text.rindex(" ")
        output = plain(np.array([ids + [0] * (16 - len(ids))]), **rule)
        chosen = jax.nn.log_softmax(output.logits[0])[np.arange(len(ids) - 1), np.array(ids[1:])]
        nats.append(-chosen[-count:].sum())
        depths += output.exit_loops[0, 0, : len(ids) - 1].tolist()
        scored += depths[-count:]
    assert found["perplexity"] == pytest.approx(np.exp(np.mean(nats)), rel=1e-3)
    assert found["mean_depth"] == pytest.approx(np.mean(depths))
    assert found["mean_scored_depth"] == pytest.approx(np.mean(scored))
    assert {row["readout"] for row in rows} == {"gate"}


def test_colours_cover_the_text_and_follow_the_depths(random_model):
    from loopjax.generation.result import Generated
    from loopjax.generation.transcript import Transcript

    tokenizer = random_model("ouro").tokenizer
    transcript = Transcript(tokenizer, tokenizer.encode("é"), stops=())
    transcript.follow(tokenizer.encode("a€\nb"))
    pieces = transcript.pieces
    assert pieces == ["a", "", "", "€", "\n", "b"]
    shown = Generated("a€\nb", pieces, [1, 2, 2, 4, 1, 1], 4).coloured()
    blue, red, end = "\x1b[30;48;5;153m", "\x1b[30;48;5;203m", "\x1b[0m"
    assert shown == f"{blue}a{end}{red}€{end}\n{blue}b{end}"


@pytest.mark.parametrize(
    ("name", "rule", "message"),
    [
        ("huginn", {"readout": "gate", "threshold": 0.5}, "needs an exit gate"),
        (
            "loopformer",
            {"readout": "entropy", "threshold": 0.5},
            "steps depend on its total number of loops",
        ),
        ("memory", {"readout": "entropy", "threshold": 0.5}, "reads logits"),
        ("ouro", {"readout": "oracle", "threshold": 0.5}, "needs the answers"),
        ("ouro", {"readout": "entropi", "threshold": 0.5}, "entropy"),
        ("ouro", {"readout": "entropy"}, "needs a threshold"),
        ("ouro", {"readout": "entropy", "threshold": np.nan}, "needs a threshold"),
        ("ouro", {"threshold": 0.5}, "needs a readout"),
        ("ouro", {"readout": lambda now, before: 1.0, "threshold": 0.5}, "for each position"),
    ],
)
def test_a_readout_that_cannot_be_had_is_refused(random_model, corpus, name, rule, message):
    model = random_model(name)
    for call in (
        lambda: model(TOKENS, **rule),
        lambda: loopjax.generate(model, ["a"], 2, **rule),
        lambda: loopjax.evaluate(model, {"text": corpus}, limit=1, **rule),
    ):
        with pytest.raises(loopjax.UserError, match=message):
            call()
