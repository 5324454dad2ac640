"""Checks that a device computes what it should. Each gives rows of an error and its tolerance."""

import dataclasses
import functools
import itertools
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import loopjax
from loopjax.layers.context import WholeRow
from loopjax.layers.kernels import parallel_attention
from loopjax.model.cost import empty_cache
from loopjax.model.spec import RunSpec
from loopjax.model.weights_mesh import on_mesh_of
from loopjax_experiments.speed.reference import OUTPUTS, reference_outputs
from loopjax_experiments.speed.rows import Row

# In float32 the greatest difference. In bfloat16, which keeps 3 digits, the relative one.
TOLERANCES = {"float32": 1e-4, "bfloat16": 0.1}
# Heads of a real size and in groups, which the reference checkpoints are too small to have.
REAL_HEADS = loopjax.ModelConfig(
    257, context=256, width=128, heads=4, kv_heads=2, head_size=128, gate="linear", loop_norm=True
)


def _row(case: str, error: Any, tolerance: float) -> Row:
    finite = float(error) if np.isfinite(error) else None
    return {
        "case": case,
        "error": finite,
        "tolerance": tolerance,
        "passed": bool(error <= tolerance),
    }


def _compared(case: str, dtype: str, pairs: list[tuple[Any, Any]]) -> Row:
    def error(ours: Any, right: Any) -> float:
        ours, right = (np.asarray(x, np.float64) for x in (ours, right))
        if dtype == "float32":
            return np.abs(ours - right).max()
        return float(np.linalg.norm(ours - right) / np.linalg.norm(right))

    return _row(f"{case}, {dtype}", np.max([error(*pair) for pair in pairs]), TOLERANCES[dtype])


def _models(reference: Path, dtype: str) -> Iterator[tuple[str, Any, np.ndarray]]:
    """Each with two rows of tokens."""
    real = loopjax.LoopedTransformer(dataclasses.replace(REAL_HEADS, dtype=dtype), nnx.Rngs(0))  # type: ignore[arg-type]
    models = {name: loopjax.load(reference / name, dtype=dtype) for name in OUTPUTS}
    for name, model in (models | {"real heads": real}).items():
        config = model.config  # type: ignore[union-attr]
        if config.visibility == "bidirectional":  # It has no cache.
            continue
        shape = (2, min(config.context, 141))
        yield name, model, np.random.default_rng(0).integers(0, config.vocab_size, shape)


def parity(reference: Path, scratch: Path) -> Iterator[Row]:
    for name in OUTPUTS:
        for dtype in TOLERANCES:
            ours, theirs = reference_outputs(reference / name, dtype)
            # Rounding can move a token's exit to another loop.
            keys = [key for key in theirs if dtype == "float32" or "exit" not in key]
            yield _compared(name, dtype, [(ours[key], theirs[key]) for key in keys])


def cache(reference: Path, scratch: Path) -> Iterator[Row]:
    """A prompt and then a token at a time, against one pass over all of them."""
    for dtype in TOLERANCES:
        for name, model, ids in _models(reference, dtype):
            with on_mesh_of(model):
                decoded = _last_logits(model, ids, loopjax.Plan.fixed(model.loops))
            yield _compared(name, dtype, [(decoded, model(ids).logits[:, -decoded.shape[1] :])])
    for name, model, ids in _models(reference, "float32"):
        prompts = ids[:, :-8].tolist()
        write = functools.partial(loopjax.generate, model, stop_tokens=())
        new = np.array(write(prompts, 8))
        prefix = len(prompts[0]) if model.config.visibility == "prefix" else None
        greedy = np.argmax(model(np.hstack([prompts, new]), prefix=prefix).logits[:, -9:-1], -1)
        yield _row(f"{name}, tokens that are not the full pass's", (new != greedy).sum(), 0)
        drafted = np.array(write(prompts, 8, speculate=1))
        yield _row(f"{name}, tokens that speculation changes", (new != drafted).sum(), 0)


@jax.jit
def _last_logits(model: loopjax.LoopedTransformer, ids: jax.Array, plan: loopjax.Plan) -> jax.Array:
    (rows, length), start = ids.shape, ids.shape[1] - 8
    empty = empty_cache(model.config, rows, model.config.context, plan.max_loops)

    def feed(held: Any, at: jax.Array) -> tuple[Any, jax.Array]:
        batch = {"inputs": ids[:, at, None], "positions": jnp.full((rows, 1), at)}
        output = model.forward(batch, RunSpec(plan, continues=True), held)
        return output.cache, model.logits(output.features)[:, 0]

    filled = model.forward({"inputs": ids[:, :start]}, RunSpec(plan), empty).cache
    return jax.lax.scan(feed, filled, jnp.arange(start, length))[1].swapaxes(0, 1)


def exits(reference: Path, scratch: Path) -> Iterator[Row]:
    """Against a shallower run, and decoding against one pass with the same exits."""
    for dtype in TOLERANCES:
        for name, model, ids in _models(reference, dtype):
            if model.shares_prefix:
                exited = model(ids, readout="fixed", threshold=2).logits
                yield _compared(f"{name}, all exit", dtype, [(exited, model(ids, loops=2).logits)])
    for name, model, ids in _models(reference, "float32"):
        if model.config.gate == "none":
            continue
        prompts, rule = ids[:, :-8].tolist(), dict[str, Any](readout="gate", threshold=0.7)
        written = loopjax.generate(model, prompts, 8, stop_tokens=(), return_depths=True, **rule)
        new, depths = np.array([w.output for w in written]), np.array([w.depths for w in written])
        whole = model(np.hstack([prompts, new]), **rule)
        wrong = new != np.argmax(whole.logits[:, -9:-1], -1)
        wrong |= ~np.isclose(depths, np.mean(whole.exit_loops, 0)[:, -9:-1])
        row = _row(f"{name}, tokens or depths that are not the full pass's", wrong.sum(), 0)
        yield row | {"mean_depth": depths.mean(), "loops": model.loops}


def resume(reference: Path, scratch: Path) -> Iterator[Row]:
    """On a generated task, which needs no files. A GPU's sums have no fixed order."""
    sizes = {"model.head_size": 64, "train.log_every": 1, "train.checkpoint_every": 3}
    sizes |= {"train.steps": 6, "train.keep_checkpoints": 2, "optimizer.warmup_steps": 1}
    for kind in ("adamw", "muon"):
        run, overrides = scratch / kind, sizes | {"optimizer.kind": kind}
        losses = []
        for _ in range(2):
            loopjax.train("mealy:smoke", run, overrides)
            losses.append([row["loss"] for row in loopjax.read_metrics(run)])
            shutil.rmtree(run / "checkpoints" / "6")
        yield _row(f"{kind}, losses after step 3", np.ptp(losses, axis=0).max(), 1e-3)


def attention(reference: Path, scratch: Path) -> Iterator[Row]:
    """The fused kernel's output and gradients, against plain attention in float32.

    Off a GPU, splash attention stands in for cuDNN's.
    """
    kernel = "cudnn" if jax.default_backend() == "gpu" else "splash"
    # Length, heads, heads of keys, their size, and whether the row holds two documents.
    shapes = (1024, 4, 4, 128, False), (129, 9, 3, 64, False), (255, 5, 5, 96, True)
    for shape, visibility in itertools.product(shapes, ("causal", "bidirectional", "prefix")):
        length, heads, kv_heads, head, packed = shape
        keys = zip(jax.random.split(jax.random.key(0), 3), (heads, kv_heads, kv_heads), strict=True)
        q, k, v = (jax.random.normal(key, (2, length, n, head), jnp.bfloat16) for key, n in keys)
        inputs, columns = (q * head**-0.5, k, v), jnp.arange(length)
        segments = (columns > jnp.array([[100], [200]])).astype(jnp.int32) * packed
        last = {
            "causal": columns[None],
            "bidirectional": jnp.full((1, length), length - 1),
            "prefix": jnp.maximum(columns, jnp.array([[120], [40]])),
        }[visibility]
        reach = {"causal": None, "bidirectional": WholeRow(last), "prefix": last}[visibility]
        fused = functools.partial(
            parallel_attention, segments=segments if packed else None, kernel=kernel, reach=reach
        )
        mask = (segments[:, :, None] == segments[:, None]) & (columns <= last[..., None])
        plain = functools.partial(jax.nn.dot_product_attention, mask=mask[:, None], scale=1)
        with jax.default_matmul_precision("highest"):
            expected = _with_gradients(plain, *(x.astype(jnp.float32) for x in (q, *inputs)))
        pairs = list(zip(_with_gradients(fused, q, *inputs), expected, strict=True))
        case = f"{kernel}, {length} tokens, {heads}/{kv_heads} heads of {head}"
        case += ", packed" * packed + f", {visibility}"
        yield _compared(case, "bfloat16", pairs)


@functools.partial(jax.jit, static_argnums=0)
def _with_gradients(attend: Callable, cotangent: jax.Array, *inputs: jax.Array) -> tuple:
    output, pull = jax.vjp(attend, *inputs)
    return output, *pull(cotangent)
