import atexit
import contextlib
import dataclasses
import functools
import gc
import os
import re
import shutil
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import settings
from jax._src.cudnn import fused_attention_stablehlo

from loopjax import LoopedTransformer, ModelConfig, backend
from loopjax.data.tokenizer import Tokenizer
from loopjax.layers.parameters import named_parameters, with_parameters
from loopjax.parallel.mesh import make_mesh
from loopjax.parallel.sharding import layouts_like

from .interpreter import interpreting

jax.config.update("jax_num_cpu_devices", 8)
# Tests spend their time compiling tiny programs, not running them.
jax.config.update("jax_disable_most_optimizations", True)
gc.set_threshold(200_000, 50, 100)  # Tracing makes many objects, and little garbage.

# Workers and subprocesses inherit the variable, so a program is compiled once in a test run.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="loopjax-tests-")
    atexit.register(shutil.rmtree, os.environ["JAX_COMPILATION_CACHE_DIR"], ignore_errors=True)
jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail if any test is skipped")
    parser.addoption("--compile-all", action="store_true", help="ignore the mark `interpreted`")
    parser.addoption("--full-size", action="store_true", help="run the manual's pages as written")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Not a fixture, so that it covers the fixtures of a whole module too."""
    marks = {mark.name for mark in item.iter_markers()}
    is_compiled = item.config.option.compile_all or marks & {"compiled", "slow"}
    is_interpreted = "interpreted" in marks and not is_compiled
    with interpreting() if is_interpreted else contextlib.nullcontext():
        return (yield)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """Each worker takes long stretches of tests, since neighbours share traces and trained runs."""
    from xdist.scheduler import WorkStealingScheduling

    return WorkStealingScheduling(config, log) if config.option.dist == "load" else None


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--no-skips") and reporter.stats.get("skipped"):
        reporter.write_line("\nA test was skipped, which --no-skips forbids.", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="session")
def public_data():
    if not os.environ.get("LOOPJAX_TEST_DATA"):
        pytest.skip("set LOOPJAX_TEST_DATA to the folder of public text and evaluation sets")
    return Path(os.environ["LOOPJAX_TEST_DATA"])


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "text.txt"
    path.write_text("".join(f"{n} times {n} is {n * n}.\n" for n in range(400)))
    return path


@pytest.fixture(scope="session")
def small_run(corpus):
    """Overrides of `lm:smoke` that many tests share, and so compile once."""
    sizes = {"model.width": 16, "model.heads": 2, "model.context": 16, "data.valid_tokens": 100}
    one_device = {"mesh.data": 1, "mesh.fsdp": 1, "mesh.tensor": 1}
    return {"data.train": str(corpus), "train.log_every": 1, **sizes, **one_device}


SIZES = {"vocab_size": 257, "context": 32, "width": 16, "heads": 2, "blocks": 1, "loops": 3}
FAMILIES = {
    "ouro": {"ffn": "swiglu", "norm_placement": "sandwich", "loop_norm": True, "gate": "linear"},
    "huginn": {
        "prelude": 1,
        "coda": 1,
        "coda_norm": True,
        "injection": "adapter",
        "norm_placement": "sandwich_sum",
        "rotary_pairs": "adjacent",
        "qk_bias": True,
    },
    "loopformer": {"modulation": "time_and_step", "positions": "learned"},
    "tmlt": {"modulation": "iteration", "blocks": 2},
    "memory": {
        "groups": 2,
        "gate": "router",
        "step_scale": 0.0,
        "local_slots": 4,
        "global_slots": 4,
        "qk_norm": True,
    },
    "gpt2": {"loops": 1, "blocks": 2, "positions": "learned", "norm": "layer", "bias": True},
    "llama": {"loops": 1, "blocks": 2, "ffn": "swiglu", "heads": 4, "kv_heads": 2},
}


@functools.cache
def _random_model(family, mesh_shape=(1, 1, 1)):
    config = ModelConfig(**SIZES | {"tie_head": False} | FAMILIES[family])
    skeleton = jax.eval_shape(lambda: LoopedTransformer(config, nnx.Rngs(0)))
    rng, shapes = np.random.default_rng(0), named_parameters(skeleton)
    values = {
        name: (name.endswith("gain") + 0.3 * rng.standard_normal(value.shape)).astype(np.float32)
        for name, value in shapes.items()
    }
    layouts = layouts_like(skeleton, shapes, make_mesh(mesh_shape))
    model = with_parameters(skeleton, jax.device_put(values, layouts))
    model.tokenizer = Tokenizer.load("bytes")
    return model


@pytest.fixture(scope="session")
def random_model():
    """A tiny byte-level model of a family, with no parameter left at a neutral value."""
    return _random_model


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="session")
def full_logits():
    """The plain forward pass over one sequence, padded so that it compiles once."""

    def logits(model, tokens, **depth):
        padded = np.zeros((1, model.config.context), np.int32)
        padded[0, : len(tokens)] = tokens
        return np.asarray(model(padded, **depth).logits)[0, : len(tokens)]

    return logits


@pytest.fixture(scope="module", autouse=True)
def room_for_compiled_programs():
    """Each takes memory maps, and Linux allows a process 65,530 of those."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        gc.unfreeze()
    gc.collect()
    gc.freeze()  # Or each later collection would walk all that JAX has cached.


TARGETS = {"tpu": "tpu", "cuda": "gpu"}
# JAX keeps traces apart by this, so none made for another platform reaches other tests.
PRETENDED = jax.make_user_context(default_value=None)


@dataclasses.dataclass
class Program:
    """A function as it would be on a TPU or under CUDA."""

    name: str
    target: str
    traced: jax.stages.Traced

    @functools.cached_property
    def text(self):
        with PRETENDED(TARGETS[self.target]):
            return self.traced.lower(lowering_platforms=(self.target,)).as_text()

    @property
    def devices(self):
        return int(re.search(r"mhlo.num_partitions = (\d+)", self.text)[1])

    @property
    def is_fused(self):
        """On several devices, cuDNN's call is made when the program is partitioned."""
        return bool(re.search(r'"splash_|__cudnn\$fmha|CustomSPMDPartitioning', self.text))

    @property
    def rounded_matmuls(self):
        """Those of float32 that an accelerator would round to fewer bits."""
        lines = re.findall(r"stablehlo\.(?:dot_general|convolution).*", self.text)
        # Splash attention's gradient takes one sum for each row, of values that were bfloat16.
        lines = [x for x in lines if "[0, 1, 2] x [0, 1, 2], contracting_dims = [3]" not in x]
        return [x for x in lines if "f32>" in x.rpartition("->")[0] and "HIGHEST" not in x]


@pytest.fixture
def pretending(monkeypatch):
    """A context in which the model's code takes its devices for a `tpu` or a `gpu`."""
    real = backend.platform
    monkeypatch.setattr(backend, "platform", lambda: PRETENDED.value or real())
    monkeypatch.setattr(backend, "is_ampere_or_later", lambda: True)
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91000)
    return PRETENDED


@pytest.fixture
def lower(pretending):
    """From a jitted function and its arguments to a `Program` for each target. Nothing compiles."""

    def programs(jitted, *arguments, **options):
        for target, platform in TARGETS.items():
            with pretending(platform):
                traced = jitted.trace(*arguments, **options)
            yield Program(jitted.__name__, target, traced)

    return programs
