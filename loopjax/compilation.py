"""JAX's persistent cache of compiled programs, so that a second start does not compile."""

import logging
import os
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

# Only for a cache in the default folder. JAX drops the programs that were used longest ago.
DEFAULTS = {
    "jax_compilation_cache_max_size": 2**30,
    "jax_persistent_cache_min_compile_time_secs": 0.3,
}

log = logging.getLogger("loopjax")


def keep_compiled_programs() -> None:
    """Gives the cache a folder, unless the user has given it one or turned it off.

    Several hosts get none: JAX writes from the first alone, so the folder has to be a shared one.
    """
    settings = jax.config.values
    chosen = settings["jax_compilation_cache_dir"] is not None
    # A lone TPU VM joins a cluster too, of one process.
    several = jax.distributed.is_initialized() and jax.process_count() > 1
    if (
        chosen
        and several
        and settings["jax_enable_compilation_cache"]
        and jax.default_backend() == "cpu"
    ):
        log.warning("The compilation cache is off: on several CPU hosts, its programs can hang.")
        compilation_cache.reset_cache()
        jax.config.update("jax_enable_compilation_cache", False)
    if chosen or several or not settings["jax_enable_compilation_cache"]:
        return
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "loopjax", "programs")
    try:
        folder = folder.expanduser()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # JAX runs what it finds there.
    except (OSError, RuntimeError):  # There is no home, or it cannot be written.
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    for name, value in DEFAULTS.items():
        if name.upper() not in os.environ:
            jax.config.update(name, value)
