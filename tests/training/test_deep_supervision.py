import json
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import loopjax
from loopjax import UserError
from loopjax.cli import main
from loopjax.config.optimizer import OptimizerConfig
from loopjax.config.run import parse_config
from loopjax.families.trm.objective import DeepSupervision
from loopjax.layers.parameters import count_parameters, named_parameters, with_parameters
from loopjax.model.spec import RunSpec, Span, objective_batch
from loopjax.model.token_flops import forward_flops, training_flops
from loopjax.training.optimizer import make_optimizer

pytestmark = pytest.mark.interpreted

# With three segments, step 2 is saved in the middle of every row's example.
RUN = {
    "model.loops": 3,
    "model.identifiers": 1,
    "optimizer.average_decay": 0.9,
    "train.checkpoint_every": 2,
    "train.log_every": 1,
    "train.steps": 5,
    **{"mesh.data": 1, "mesh.fsdp": 2, "mesh.tensor": 1},
}


def sized(name, overrides=None):
    run = parse_config(loopjax.load_config(name, overrides))
    return run.sized_for(task := run.make_task()).model, task


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trm")
    return folder, loopjax.train("trm:smoke", folder, RUN)


@pytest.fixture(scope="module")
def on_one_device(tmp_path_factory):
    mesh = {"mesh.data": 1, "mesh.fsdp": 1, "mesh.tensor": 1}
    return loopjax.train("trm:smoke", tmp_path_factory.mktemp("trm"), RUN | mesh)


@pytest.mark.slow
def test_a_run_killed_amid_its_segments_resumes_bit_for_bit(tmp_path, start, trained):
    flags = [f"--config.{key}={value}" for key, value in RUN.items()]
    command = ["train", "trm:smoke", f"--workdir={tmp_path / 'run'}", *flags]
    child = start(
        "with_fault", command, tmp_path / "errors", "kill_at_event", "os.rename", "4.orbax"
    )
    child.join(300)
    assert child.exitcode == -signal.SIGKILL
    assert [p.name for p in (tmp_path / "run/checkpoints").iterdir() if p.name.isdecimal()] == ["2"]
    loopjax.train("trm:smoke", tmp_path / "run", RUN)
    runs = tmp_path / "run", trained[0]
    for averaged in (False, True):
        both = (named_parameters(loopjax.load(run, averaged=averaged)) for run in runs)
        jax.tree.map(np.testing.assert_array_equal, *both)
    ours, theirs = ([r | {"tokens_per_second": 0} for r in loopjax.read_metrics(x)] for x in runs)
    assert ours == theirs and [row.get("segments") for row in ours] == [None, None, 3, None, None]


def test_rows_keep_their_examples_and_halt_by_the_rules_of_hrm():
    config, task = sized("hrm:smoke", {"model.loops": 3, "model.init_std": None})
    model, objective = (
        loopjax.LoopedTransformer(config, nnx.Rngs(0)),
        DeepSupervision(exploration=0),
    )
    head = {"groups.0.halt.kernel": np.random.default_rng(1).normal(size=(16, 2)).astype("f4")}
    model = with_parameters(model, named_parameters(model) | head)
    offered, key = [task.batch(step) for step in range(4)], jax.random.key(0)

    def heads(model):
        output = model(
            np.concatenate([batch["inputs"] for batch in offered]), loops=4, observe=loopjax.Trace()
        )
        both = np.stack([output.side[f"{n}_logit"][0, :, 0] for n in ("halt", "continue")], -1)
        return output, both.reshape(4, 8, 4, 2)

    # So that about half of the segments want to halt.
    middle = np.float32([np.median(np.diff(heads(model)[1])), 0])
    model = with_parameters(model, named_parameters(model) | {"groups.0.halt.bias": middle - 5})
    output, logits = heads(model)
    states = np.reshape(output.observed.answer, (4, 4, 8, 17, 16))

    def given(batch):
        return objective_batch(batch, RunSpec(loopjax.Plan.fixed(1), keys=jax.random.split(key, 8)))

    take_step, carry = jax.jit(objective), objective.initial_carry(model, given(offered[0]))
    taken, done, rows, lengths = np.zeros(8, int), np.zeros(8, int), np.arange(8), set()
    for step, batch in enumerate(offered):
        terms, carry = take_step(model, given(batch), key, carry)
        taken = np.where(done == 0, step, taken)
        np.testing.assert_allclose(carry.state.answer, states[done, taken, rows], atol=1e-4)
        (halt, go_on), following = logits[taken, rows, done].T, logits[taken, rows, done + 1]
        worth = 1 / (1 + np.exp(-np.where(done == 2, following[:, 0], following.max(1))))
        expected = (np.logaddexp(0, go_on) - worth * go_on).sum()
        assert terms["loss_continue"][0] == pytest.approx(expected, rel=1e-3)
        halts = (done == 2) | (halt > go_on)
        lengths |= {*(done[halts] + 1)}
        done = np.where(halts, 0, done + 1)
        np.testing.assert_array_equal(carry.done, done)
    assert {1, 3} <= lengths


def test_a_tenth_of_rows_explore_for_two_segments_or_more():
    batch = objective_batch({}, RunSpec(None, keys=jax.random.split(jax.random.key(0), 20_000)))
    shares = np.bincount(DeepSupervision()._least_loops(batch, 6)) / 20_000
    np.testing.assert_allclose(shares, [0.9, 0, *[0.02] * 5], atol=0.005)


def test_adam_atan2_follows_its_equations_and_moves_only_the_identifiers_in_use():
    rng, names = np.random.default_rng(0), ("kernel", "identifier_vectors")
    values = {name: rng.normal(size=(3, 2)).astype("f4") for name in names}
    config = OptimizerConfig("adam_atan2", 0.1, warmup_steps=0, final_share=1, clip=None)
    network = nnx.Dict(
        kernel=values["kernel"],
        identifier_vectors=nnx.Param(values["identifier_vectors"], role="rows"),
    )
    network.loops = 1
    optimizer = make_optimizer(config, 10, network)
    state, mean, square = optimizer.init(values), 0, 0
    for step in (1, 2):
        gradient = 1e-12 * rng.normal(size=(3, 2)).astype("f4") * np.float32([[1], [0], [1]])
        updates, state = optimizer.update(
            dict.fromkeys(names, jnp.asarray(gradient)), state, values
        )
        mean, square = 0.9 * mean + 0.1 * gradient, 0.95 * square + 0.05 * gradient**2
        angle = np.arctan2(mean / (1 - 0.9**step), np.sqrt(square / (1 - 0.95**step)))
        by_sign = (np.sign(gradient) + 0.1 * values[names[1]]) * (gradient != 0)
        np.testing.assert_allclose(updates["kernel"], -0.1 * (angle + 0.1 * values["kernel"]), 1e-4)
        np.testing.assert_allclose(updates[names[1]], -0.1 * by_sign, 1e-5)


@pytest.mark.parametrize(
    ("name", "millions", "passes", "with_gradient"),
    [("trm:paper", 5, 42, 14), ("trm:paper_attention", 7, 42, 14), ("hrm:paper", 27, 24, 8)],
)
def test_published_recipes_have_the_published_sizes(name, millions, passes, with_gradient):
    config = sized(name, {"task.count": 4})[0]
    shapes = jax.eval_shape(lambda: loopjax.LoopedTransformer(config, nnx.Rngs(0)))
    assert round(count_parameters(shapes) / 1e6) == millions
    positions = 81 + config.registers
    across = 3 * 512 * 512 if config.block else 4 * 512 * 512 + 2 * 512 * positions
    block = 2 * (across + 3 * 512 * 1536) * positions / 81
    assert forward_flops(config, 81, 1) == pytest.approx(passes * block, rel=1e-3)
    assert training_flops(config, 81, 1) == pytest.approx(
        (passes + 2 * with_gradient) * block, 1e-3
    )


@pytest.fixture(scope="module")
def puzzles(tmp_path_factory):
    task, path = sized("trm:smoke")[1], tmp_path_factory.mktemp("puzzles") / "a.txt"
    inputs = task.parts[1].inputs[:11]
    path.write_text("\n".join(task.written(row, row) for row in inputs))
    return path, inputs, task.parts[1].targets[:11]


def test_each_puzzle_stops_where_a_whole_run_says_it_should(on_one_device, puzzles):
    (path, inputs, _), model = puzzles, on_one_device
    parameters = named_parameters(model) | {"groups.0.halt.bias": jnp.zeros(2)}
    parameters["groups.0.halt.kernel"] = np.random.default_rng(0).normal(size=(16, 2)).astype("f4")
    model = with_parameters(model, parameters)
    logits = np.asarray(model(inputs).gate_logits[0, :, 0])
    bar = np.quantile(logits.max(1), 0.35)
    model = with_parameters(model, parameters | {"groups.0.halt.bias": jnp.full(2, -bar)})
    last = np.where((logits > bar).any(1), (logits > bar).argmax(1), 2)
    assert len(set(last)) > 1
    results = loopjax.solve(model, path, batch_size=4, draw=6)
    assert [r["segments"] for r in results] == (last + 1).tolist()
    assert [r["halted"] for r in results] == (logits > bar).any(1).tolist()
    answers = loopjax.answers_by_loop(model, inputs, 3)[last, np.arange(11)]
    digits = ["".join(str(t - 1) if t > 1 else "." for t in row) for row in answers]
    assert [r["answer"] for r in results] == digits
    assert [len(r.get("drawings", ())) for r in results] == [*(last[:6] + 2), *[0] * 5]


def test_frozen_cells_hold_their_states_while_the_register_runs_on(on_one_device, puzzles):
    model, inputs = on_one_device, puzzles[1][:2]
    after = np.array([[1] * 15 + [3], [1] * 8 + [2] * 8])
    stopped = objective_batch({"inputs": inputs}, RunSpec(None, Span(last=after)))
    ours = jax.jit(lambda m, batch: m.run(batch, loopjax.Plan.fixed(3)).state)(model, stopped)
    theirs = model(inputs, edit=loopjax.Freeze(np.hstack([[[3], [2]], after]))).state
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.slow
def test_the_commands_solve_score_diagnose_and_export(tmp_path, capsys, trained, puzzles):
    (folder, model), (path, inputs, targets), one = trained, puzzles, ["--mesh", "1,1,1"]
    main(["solve", str(folder), str(path), "--averaged", *one])
    printed = capsys.readouterr()
    assert [len(line) for line in printed.out.splitlines()] == [16] * 11
    assert "Segment 3" in printed.err and "Correct: 0 of 11" in printed.err

    main(["export", str(folder), "--out", str(tmp_path / "out")])
    main(["eval", str(tmp_path / "out"), f"--task=sudoku={path}", "--loops=1,3", "--json", *one])
    rows = [r for r in json.loads(capsys.readouterr().out) if r["metric"] == "cell_accuracy"]
    expected = (loopjax.answers_by_loop(model, inputs, 3) == targets).mean((1, 2))
    assert [row["value"] for row in rows] == pytest.approx(expected[::2])

    results = loopjax.diagnose(folder, None, tmp_path / "diagnosis", limit=8)
    assert set(results.distinct("condition")) >= {"plain", "frozen", "cached"}
    assert "exited" not in results.distinct("condition")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, x, path: m(x[:, :9]), "exactly 16 positions"),
        (lambda m, x, path: m(x, identifiers=[1] * 11), "from 0 to 0"),
        (lambda m, x, path: m(x, readout="gate", threshold=0.5), "all leave the loop together"),
        (lambda m, x, path: loopjax.evaluate(m, {"sudoku": path}, shots=1), "shots has no effect"),
        (lambda m, x, path: loopjax.solve(m, path, kind="sudoko"), "sudoku"),
    ],
)
def test_a_mistake_is_named(on_one_device, puzzles, call, message):
    with pytest.raises(UserError, match=message):
        call(on_one_device, puzzles[1], puzzles[0])
