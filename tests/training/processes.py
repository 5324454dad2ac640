"""What the processes of test_faults.py and test_hosts.py run."""

import contextlib
import io
import json
import os
import resource
import signal
import sys

import grain  # noqa: F401  (imported once, before the forks)
import jax
import optax  # noqa: F401
import orbax.checkpoint  # noqa: F401

from loopjax.cli import main
from loopjax.runs.metrics import MetricsWriter
from loopjax.studies import runner  # noqa: F401
from loopjax.tasks.text import TextData

jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def signal_as_logged(step, *numbers):
    write = MetricsWriter.write

    def write_then_signal(self, logged, values):
        write(self, logged, values)
        for number in numbers if logged == step else ():
            os.kill(os.getpid(), number)

    MetricsWriter.write = write_then_signal


def kill_at_event(name, text):
    def hook(event, arguments):
        if event == name and text in str(arguments[0]):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def limit_file_size(size):
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 1e9)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def with_fault(command, errors, fault, *details):
    jax.config.update("jax_num_cpu_devices", 8)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    globals()[fault](*details)
    try:
        with contextlib.redirect_stderr(io.StringIO()) as text:
            main(command)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        errors.write_text(text.getvalue())


def one_of_two(index, port, commands, report):
    """Runs each command, and reports its exit status, its output and the rows that it read.

    A command may come with a signal, which host 1 sends itself as it is given that step's batch.
    """
    jax.config.update("jax_num_cpu_devices", 2)
    flags = [f"--coordinator=127.0.0.1:{port}", "--num-processes=2", f"--process-id={index}"]
    flags.append("--peer-timeout=10")
    batches, outcomes = TextData.batches, {}

    def watched(self, start, rows):
        outcome["rows"] = rows.tolist()
        for step, batch in enumerate(batches(self, start, rows), start + 1):
            if index == 1 and step == at_step:
                os.kill(os.getpid(), number)
            yield batch

    TextData.batches = watched
    for name, (command, number, at_step) in commands.items():  # noqa: B007
        outcome, output, errors = {"status": "returned"}, io.StringIO(), io.StringIO()
        try:
            with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
                main([word.replace("HOST", str(index)) for word in command] + flags)
        except SystemExit as stop:
            outcome["status"] = stop.code
        outcomes[name] = outcome | {"output": output.getvalue(), "errors": errors.getvalue()}
        report.write_text(json.dumps(outcomes))
    sys.exit(outcome["status"] != "returned")
