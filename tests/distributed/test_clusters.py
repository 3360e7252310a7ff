"""What a cluster adds: restarts, failed collectives, limits on cores, and SLURM."""

import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from torch import distributed as dist

import dpengine as dp
from dpengine.distributed import cores, joining
from dpengine.distributed.messages import Messenger
from dpengine.kitti.loading import worker_count
from dpengine.kitti.recipe import PRESETS
from tests.launching import free_port, python


@pytest.fixture
def messenger(monkeypatch):
    monkeypatch.setattr(dist, "get_rank", lambda: 0)
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    return Messenger(None, timedelta(seconds=5))


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 8.00 MiB"),
        RuntimeError("Invalid scalar type"),
        RuntimeError("CUDA error: the launch timed out and was terminated"),
        dist.DistBackendError("ncclUnhandledCudaError: Call to CUDA function failed."),
        dist.DistBackendError("ncclInvalidUsage: This usually reflects invalid usage"),
        MemoryError(),
    ],
    ids=repr,
)
def test_a_collective_that_fails_by_itself_raises_its_own_error(messenger, error):
    with pytest.raises(type(error)) as caught, messenger.together(), messenger.explaining_loss():
        raise error
    assert caught.value is error


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("Connection closed by peer [127.0.0.1]:4242"),
        RuntimeError("Read error [127.0.0.1]:4242: Connection reset by peer"),
        RuntimeError("Timed out waiting 3000ms for recv operation to complete"),
        RuntimeError("Application timeout caused pair closure"),
        dist.DistBackendError("ncclRemoteError: A call failed possibly due to a network error"),
        dist.DistNetworkError("Failed to recv, got 0 bytes."),
    ],
    ids=repr,
)
def test_a_broken_connection_or_a_timeout_is_a_lost_process(messenger, error):
    with pytest.raises(dp.ProcessError, match="lost touch") as caught, messenger.explaining_loss():
        raise error
    assert caught.value.__cause__ is error


RESTARTED = """
import os, sys, torch
import dpengine as dp
from dpengine.distributed import collectives

def no_memory(bucket):
    raise torch.OutOfMemoryError("CUDA out of memory")

def attempt(rank, restarts, fails):
    os.environ.update(RANK=str(rank), TORCHELASTIC_RESTART_COUNT=str(restarts))

    def step(model, batch):
        if fails:
            collectives.compat.flatten_dense_tensors = no_memory
        return model(batch).sum()

    try:
        engine = dp.Engine(torch.nn.Linear(1, 1), "cpu", step=step, run_dir=False)
        engine.fit([torch.ones(1, 1)] * 2)
    except Exception as error:
        return f"{type(error).__name__}: {error}"

# As under torchrun, the store outlives the processes.
os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=sys.argv[1], WORLD_SIZE="2")
os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", DPENGINE_TIMEOUT_SECONDS="30")
import torch._dynamo
store = torch.distributed.TCPStore("127.0.0.1", int(sys.argv[1]), is_master=True)
for number in range(2):
    children = []
    for rank in range(2):
        if not (child := os.fork()):
            try:
                result = attempt(rank, restarts=number * rank, fails=(number, rank) == (0, 1))
                os.write(1, f"\\nattempt {number}, process {rank}: {result}\\n".encode())
            except Exception:
                sys.excepthook(*sys.exc_info())
            os._exit(0)
        children.append(child)
    for child in children:
        os.waitpid(child, 0)
"""


def test_a_job_runs_out_of_memory_in_a_collective_and_restarts_with_unequal_counts():
    output, _ = python("-c", RESTARTED, free_port())
    assert "attempt 0, process 1: OutOfMemoryError" in output, output
    assert re.search("attempt 0, process 0: ProcessError: .*lost touch", output), output
    assert len(re.findall("attempt 1, process .: None", output)) == 2, output


def test_each_attempt_has_a_new_name_whatever_earlier_ones_left(monkeypatch):
    store, names = dist.HashStore(), []
    store.set_timeout(timedelta(seconds=1))
    monkeypatch.setenv(joining.TIMEOUT_SWITCH, "1")
    for size in (3, 2):
        with ThreadPoolExecutor(size) as pool:
            ranks = reversed(range(size))  # process 0 comes last, so the others read an old offer
            each = [pool.submit(joining._name_attempt, store, rank, size) for rank in ranks]
            (name,) = {future.result() for future in each}
        names.append(name)
        if size == 3:
            with pytest.raises(dp.ProcessError, match="Not all of the 3 processes have started"):
                joining._name_attempt(store, 1, size)
    assert names[0] != names[1]


def test_processes_that_cannot_connect_name_the_interface_setting(monkeypatch):
    def refuse(**_):
        raise RuntimeError("Gloo connectFullMesh failed with Connection refused")

    monkeypatch.setattr(dist, "new_group", refuse)
    with pytest.raises(dp.ProcessError, match=r"(?s)Connection refused.*GLOO_SOCKET_IFNAME"):
        joining._messenger(object())


@pytest.mark.parametrize(
    ("quota", "processes", "workers"),
    [(None, 1, 6), ("max 100000", 1, 6), ("350000 100000", 1, 2), (None, 3, 2)],
)
def test_loader_workers_keep_to_the_cores_that_were_given(monkeypatch, quota, processes, workers):
    monkeypatch.setattr(os, "cpu_count", lambda: 256)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(12)), raising=False)
    monkeypatch.setattr(cores, "_QUOTA", Path("cpu.max"))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(processes))
    if quota:
        Path("cpu.max").write_text(quota)
    assert worker_count(PRESETS["full"], [torch.device("cuda", 0)] * 8) == workers


SAVE = "sleep 0.05; mkdir -p runs/7/checkpoints; touch runs/7/checkpoints/last.pt"


@pytest.mark.parametrize(
    ("job", "status", "is_requeued"),
    [
        pytest.param(SAVE, 0, False, id="finished"),
        pytest.param(f"{SAVE}; exit 1", 1, True, id="stopped by a signal"),
        pytest.param("exit 1", 1, False, id="broken"),
        pytest.param(f"kill -TERM $PPID; {SAVE}; exit 1", 143, False, id="cancelled"),
    ],
)
def test_the_slurm_script_requeues_only_a_run_that_can_go_on(job, status, is_requeued):
    page = (Path(__file__).parents[2] / "docs/how-to/several-machines.md").read_text()
    script = re.search(r"#!/bin/bash\n[^`]*(?=```)", page)[0]
    for name, body in {"srun": job, "scontrol": 'echo "$@" >> calls'}.items():
        Path(name).write_text(f"#!/bin/sh\n{body}\n")
        Path(name).chmod(0o755)
    environment = {"PATH": f"{Path.cwd()}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    assert subprocess.run(["bash", "-c", script], env=environment, timeout=30).returncode == status
    assert ("requeue 7" in Path("calls").read_text()) == is_requeued
    assert Path("runs/7/checkpoints/last.pt").exists() == (SAVE in job)
