"""Finding the other processes, and this one's devices."""

import atexit
import os
import socket
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import lru_cache
from typing import Any

import torch
from torch import distributed as dist

from dpengine.distributed.messages import Messenger
from dpengine.errors import ProcessError, UsageError
from dpengine.log import warn
from dpengine.parallel.device.resolve import Devices, resolve_devices
from dpengine.parallel.world import World

TIMEOUT_SWITCH = "DPENGINE_TIMEOUT_SECONDS"


def own_devices(devices: Devices) -> tuple[torch.device, ...]:
    """Left to choose, the processes on one host divide its GPUs."""
    messenger, found = _join(), resolve_devices(devices)
    if messenger is None:
        return found
    # A scheduler may already have given each process GPUs of its own.
    seen = [] if devices is not None else list(map(_card, found))
    hosts = messenger.exchange("finding devices", (socket.gethostname(), seen))
    host = hosts[messenger.rank]
    place, count = hosts[: messenger.rank].count(host), hosts.count(host)
    return found if devices is not None else share_of(found, place, count)


def share_of(found: Sequence[torch.device], place: int, count: int) -> tuple[torch.device, ...]:
    start = place * len(found) // count
    return tuple(found[start : max(start + 1, (place + 1) * len(found) // count)])


def world_for(devices: Sequence[torch.device]) -> World:
    if (messenger := _join()) is None:
        return World(len(devices))
    from dpengine.distributed.world import (
        DistributedWorld,  # not every torch is built with what it imports
    )

    own = (len(devices), _card(devices[0]))
    widths, cards = zip(*messenger.exchange("making an Engine", own), strict=True)
    gpus = [card for card in cards if card]
    if len(set(gpus)) < len(gpus):
        warn(
            "Several processes use the same GPU, so gradients go through the host. Leave devices "
            "out, and start at most one process for each GPU."
        )
    has_nccl = len(set(gpus)) == len(cards) and "nccl" in dist.get_backend_config()
    return DistributedWorld(messenger, widths, has_nccl)


def _card(device: torch.device) -> str | None:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def _join() -> Messenger | None:
    if not dist.is_available():
        return None
    is_launched = "MASTER_ADDR" in os.environ and "RANK" in os.environ
    if not dist.is_initialized() and is_launched and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        _start_group()
    is_one_of_several = dist.is_initialized() and dist.get_world_size() > 1
    return _messenger(dist.group.WORLD) if is_one_of_several else None


def _start_group() -> None:
    store, rank, size = next(dist.rendezvous("env://", timeout=_timeout()))
    # After a restart, torchrun's store may still hold the addresses of the dead processes.
    store = dist.PrefixStore(_name_attempt(store, rank, size), store)
    has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
    backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
    with _explaining_connection():
        dist.init_process_group(
            backend, timeout=_timeout(), store=store, rank=rank, world_size=size
        )
    atexit.register(_end_group, os.getpid())


def _name_attempt(store: Any, rank: int, size: int) -> str:
    """A new name that all the live processes agree on, whatever dead ones left in the store.

    torchrun's restart count won't do: each machine counts only the failures of its own processes.
    So process 0 offers a random name. Another process may still read an old offer, so it trusts
    only the answer that comes under a random key of its own.
    """
    store, own = dist.PrefixStore("dpengine attempt", store), uuid.uuid4().hex
    try:
        if rank == 0:
            store.set("offer", own)
            for other in range(1, size):
                store.set(store.get(f"{own} {other}").decode(), own)
            return own
        deadline = time.monotonic() + _timeout().total_seconds()
        while not store.check([own]):
            if time.monotonic() > deadline:
                raise TimeoutError("process 0 did not answer")
            store.set(f"{store.get('offer').decode()} {rank}", own)
            time.sleep(0.05)
        return str(store.get(own).decode())
    except (dist.DistError, TimeoutError) as error:
        raise ProcessError(
            f"Not all of the {size} processes have started ({error}). See the others' output. If "
            f"they are only slow, raise {TIMEOUT_SWITCH}."
        ) from error


@contextmanager
def _explaining_connection() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ProcessError(
            f"The processes could not connect to each other: {error}\n"
            "By default gloo listens on the address of the machine's host name, which is often "
            "a loopback address that other machines can't reach. Set GLOO_SOCKET_IFNAME on each "
            "machine to the network interface that joins them, such as eth0."
        ) from error


def _end_group(pid: int) -> None:
    _messenger.cache_clear()
    if dist.is_initialized() and pid == os.getpid():
        dist.destroy_process_group()


@lru_cache(maxsize=1)
def _messenger(world: object) -> Messenger:
    """With a group of its own, which stays clear of the program's collectives and of the GPUs."""
    with _explaining_connection():
        group = dist.new_group(backend="gloo", timeout=_timeout())
    return Messenger(group, _timeout())


def _timeout() -> timedelta:
    text = os.environ.get(TIMEOUT_SWITCH, "600")
    if not text.isdecimal() or not int(text):
        raise UsageError(f"{TIMEOUT_SWITCH} must be a whole number above zero, not {text!r}.")
    return timedelta(seconds=int(text))
