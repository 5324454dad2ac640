import os
from unittest import mock

import jax
import pytest

import loopjax
from loopjax.parallel import cluster

SLURM = {"SLURM_STEP_NODELIST": "node[1-2]", "SLURM_STEP_NUM_TASKS": "2"}
TIMEOUTS = {"heartbeat_timeout_seconds": 40, "shutdown_timeout_seconds": 40}


@pytest.fixture
def initialize(monkeypatch):
    """Stands in for JAX's, so that nothing is detected or contacted."""
    monkeypatch.setattr(jax.config, "update", mock.Mock())
    monkeypatch.setattr(jax.distributed, "initialize", mock.Mock())
    monkeypatch.setattr(type(jax.config), "values", {"jax_platforms": None})
    return jax.distributed.initialize


@pytest.mark.parametrize(
    ("environment", "has_tpu", "options"),
    [
        ({}, False, None),
        ({"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4"}, False, None),  # a batch script, without srun
        (SLURM | {"SLURM_STEP_NUM_TASKS": "1"}, False, None),
        (SLURM, False, {"cluster_detection_method": "slurm"}),
        ({}, True, {}),
        ({"TPU_WORKER_HOSTNAMES": "localhost", "TPU_SKIP_MDS_QUERY": "1"}, True, None),  # Colab
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, True, {}),
        ({"TPU_PROCESS_ADDRESSES": "a:1,b:1", "TPU_SKIP_MDS_QUERY": "1"}, True, {}),
        ({"TPU_PROCESS_ADDRESSES": "a:1,b:1", "TPU_WORKER_HOSTNAMES": "a"}, True, {}),
        ({"TPU_PROCESS_ADDRESSES": "a:1", "TPU_WORKER_HOSTNAMES": "a,b"}, True, None),
        ({"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "2"}, True, {}),
    ],
)
def test_only_a_job_of_several_hosts_is_joined(initialize, environment, has_tpu, options):
    with (
        mock.patch.dict(os.environ, environment, clear=True),
        mock.patch.object(cluster, "_has_tpu", return_value=has_tpu),
    ):
        loopjax.join_hosts(num_processes=1)
        loopjax.join_hosts()
    assert initialize.mock_calls == ([] if options is None else [mock.call(**options, **TIMEOUTS)])


def test_a_file_of_addresses_comes_before_the_variables(initialize, tmp_path):
    file = tmp_path / "addresses"
    environment = {"TPU_PROCESS_ADDRESSES_PATH": str(file), "TPU_PROCESS_ADDRESSES": "a:1"}
    with (
        mock.patch.dict(os.environ, environment, clear=True),
        mock.patch.object(cluster, "_has_tpu", return_value=True),
    ):
        with pytest.raises(loopjax.UserError, match="Cannot read TPU_PROCESS_ADDRESSES_PATH"):
            loopjax.join_hosts()
        file.write_text("\n")
        with pytest.raises(loopjax.UserError, match="is empty"):
            loopjax.join_hosts()
        file.write_text("a:1\n")
        loopjax.join_hosts()
        initialize.assert_not_called()
        file.write_text("a:1,b:1\n")
        loopjax.join_hosts()
    initialize.assert_called_once_with(**TIMEOUTS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("127.0.0.1:9", 2), "Give all of"),
        ((None, 2, 0), "Give all of"),
        (("127.0.0.1:9", 2, 2), "counts from 0"),
        (("127.0.0.1", 2, 0), "HOST:PORT"),
        (("127.0.0.1:70000", 2, 0), "HOST:PORT"),
    ],
)
def test_a_wrong_place_is_refused_at_once(initialize, arguments, message):
    with pytest.raises(loopjax.UserError, match=message):
        loopjax.join_hosts(*arguments)
    initialize.assert_not_called()


@pytest.mark.parametrize(
    ("before", "chips"),
    [
        ({"TPU_HOST_BOUNDS": "2,2,1"}, "2,2,1"),
        ({"TPU_PROCESS_BOUNDS": "1,1,1", "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1"}, "1,1,1"),
    ],
)
def test_a_host_of_a_pod_that_runs_alone_bounds_libtpu_to_itself(initialize, before, chips):
    with (
        mock.patch.dict(os.environ, before, clear=True),
        mock.patch.object(cluster, "_has_tpu", return_value=True),
        mock.patch.object(cluster, "_tpu_files", return_value=["0", "1", "2", "3"]),
    ):
        loopjax.join_hosts(num_processes=1)
        assert os.environ["TPU_PROCESS_BOUNDS"] == os.getenv("TPU_HOST_BOUNDS", "1,1,1") == "1,1,1"
        assert os.environ["TPU_CHIPS_PER_PROCESS_BOUNDS"] == chips
    initialize.assert_not_called()
