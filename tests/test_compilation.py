import os
import subprocess
import sys

import jax
import pytest

from loopjax.compilation import keep_compiled_programs

PROGRAM = """
import jax
from loopjax.compilation import keep_compiled_programs

jax.numpy.ones(2) + 1  # A notebook has compiled something before it trains.
keep_compiled_programs()
jax.monitoring.register_event_listener(print)
jax.jit(lambda x: 3 * x + 2)(1.0)
"""


def test_a_second_start_reads_the_programs_of_the_first(tmp_path):
    own = {"XDG_CACHE_HOME": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    environment = os.environ | own
    del environment["JAX_COMPILATION_CACHE_DIR"]
    first, second = (
        subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, text=True)
        for _ in range(2)
    )
    assert "cache_misses" in first and "cache_hits" not in first
    assert "cache_hits" in second and "cache_misses" not in second
    assert (tmp_path / "loopjax" / "programs").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("case", ["chosen", "turned off", "unwritable"])
def test_the_cache_is_left_as_it_is(tmp_path, monkeypatch, case):
    home, before = tmp_path / "home", jax.config.jax_compilation_cache_dir
    monkeypatch.setenv("XDG_CACHE_HOME", str(home))
    if case == "unwritable":
        home.touch()
    folder = before if case == "chosen" else None
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_enable_compilation_cache", case != "turned off")
    try:
        keep_compiled_programs()
        assert jax.config.jax_compilation_cache_dir == folder
        assert not home.is_dir()
    finally:
        jax.config.update("jax_compilation_cache_dir", before)
        jax.config.update("jax_enable_compilation_cache", True)


@pytest.mark.parametrize(("hosts", "kept"), [(1, True), (2, False)])
def test_a_cluster_has_the_default_cache_only_if_it_is_one_host(tmp_path, monkeypatch, hosts, kept):
    settings = {"jax_compilation_cache_dir": None, "jax_enable_compilation_cache": True}
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(type(jax.config), "values", settings)
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(jax, "process_count", lambda: hosts)
    keep_compiled_programs()
    assert (settings["jax_compilation_cache_dir"] is not None) == kept
