import json
import subprocess
import sys

import pytest

BARE_MACHINE = """
import sys

for name in ("grain", "tensorflow_datasets", "gcsfs", "tensorboardX", "backports.zstd", "pyarrow"):
    sys.modules[name] = None  # so that importing it fails

import jax

jax.config.update("jax_disable_most_optimizations", True)
from loopjax.cli import main

main(["train", "mealy:smoke", "--workdir", "run"])
main(["export", "run", "--out", "model"])
"""


@pytest.mark.slow
def test_a_generated_task_trains_without_the_libraries_for_data_and_logs(tmp_path):
    command = [sys.executable, "-c", BARE_MACHINE]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "tensorboardX is not installed" in done.stderr
    assert json.loads((tmp_path / "run" / "metrics.jsonl").read_text())["step"] == 6
