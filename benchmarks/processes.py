"""Contenders in processes of their own, which idle between their turns."""

import tempfile
import warnings
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks.contenders import pinned, train
from benchmarks.timing import seconds


def ddp(workload, devices, rank):
    """As an expert would: gradients live in the buckets, the graph is static, buffers stay put."""
    warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
    device = devices[rank]
    model = DistributedDataParallel(
        workload.model().to(device),
        None if device.type == "cpu" else [device],
        broadcast_buffers=False,
        gradient_as_bucket_view=True,
        static_graph=True,
    )
    optimizer = workload.optimizer(model)
    batches = pinned(workload.batches(len(devices))[rank :: len(devices)], device)

    def measure():
        return seconds(lambda: train(workload, model, optimizer, batches, device)) / workload.steps

    return measure


class Team:
    """Call it for a step's seconds."""

    def __init__(self, pipes):
        self._pipes = pipes

    def __call__(self):
        return max(self.ask("measure"))

    def peak_megabytes(self):
        """Resident on the host, added up over the processes. They share their libraries."""
        peaks, files = zip(*self.ask("memory"), strict=True)
        return sum(peaks) - sum(files[1:])

    def ask(self, request):
        for pipe in self._pipes:
            pipe.send(request)
        return [pipe.recv() for pipe in self._pipes]


@contextmanager
def team(make, devices):
    """One process for each device, in which `make(rank)` gives the function that measures.

    Several form a process group.
    """
    context, pipes, processes = torch.multiprocessing.get_context("spawn"), [], []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(len(devices)):
                ours, theirs = context.Pipe()
                store = Path(folder, "store").as_uri()
                arguments = (make, devices, rank, store, theirs)
                processes.append(context.Process(target=_serve, args=arguments))
                processes[-1].start()
                theirs.close()
                pipes.append(ours)
            for pipe in pipes:
                pipe.recv()
            yield Team(pipes)
            for pipe in pipes:
                pipe.send(None)
            for process in processes:
                process.join(30)
        finally:
            for process in processes:
                process.kill()
                process.join()


def _serve(make, devices, rank, store, pipe):
    if is_cpu := devices[rank].type == "cpu":
        torch.set_num_threads(1)
    else:
        torch.cuda.set_device(devices[rank])
    if len(devices) > 1:
        backend = "gloo" if is_cpu else "nccl"
        dist.init_process_group(backend, store, rank=rank, world_size=len(devices))
    measure = make(rank)
    pipe.send("ready")
    while request := pipe.recv():
        pipe.send(measure() if request == "measure" else _peak_megabytes())


def _peak_megabytes():
    """On Linux: the most that was resident, and how much of that is libraries' files."""
    lines = [line.split() for line in Path("/proc/self/status").read_text().splitlines()]
    sizes = {line[0]: int(line[1]) * 1024 / 1e6 for line in lines if line[-1] == "kB"}
    return sizes["VmHWM:"], sizes["RssFile:"]
