"""`dpengine doctor`: a report on this machine, in Markdown, for pasting into a bug report."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Sequence

from dpengine.doctor import exactness, hardware, scaling
from dpengine.errors import UsageError, require_positive
from dpengine.parallel.device.resolve import CPU, resolve_devices


def add_to(parser: ArgumentParser) -> None:
    parser.description = run.__doc__
    parser.add_argument("--devices", help="such as 0,1,2,3 (default: every GPU, else cpu,cpu)")
    parser.add_argument(
        "--batch-size", type=int, help="images for each device (default: 64, or 4 on the CPU)"
    )
    parser.add_argument("--seconds", type=float, default=2, help="for each timing (default: 2)")
    parser.set_defaults(run=run)


def run(args: Namespace) -> int:
    """List the GPUs and their links, compare training on all of them with one, and time it.

    The exit status is 1 if any way of training failed its test.
    """
    require_positive("--batch-size", args.batch_size)
    if not 0 <= args.seconds <= 600:
        raise UsageError(f"--seconds must be from 0 to 600, not {args.seconds}.")
    devices = resolve_devices(args.devices)
    if devices == (CPU,) and not args.devices:
        print("torch sees no GPU, so this report is about two replicas on the CPU.\n")
        devices = (CPU, CPU)
    print(f"{hardware.versions()}\n")
    gpus = [device for device in dict.fromkeys(devices) if device.type == "cuda"]
    if gpus:
        _table(["GPU", "Name", "Free / total GiB", "Capability"], map(hardware.describe, gpus))
    if len(gpus) > 1:
        print("GB/s of a copy from each GPU (row) to each other (column):\n")
        _table(["", *map(str, gpus)], hardware.links(gpus))
        print(f"{hardware.nccl(gpus)}\n{hardware.topology()}")

    results = list(exactness.compare(devices))
    print("Training on all devices, against a plain loop on one, in float64 on uneven batches:\n")
    _table(["Mode", "Result"], ((each.mode, each.text) for each in results))

    batch_size = args.batch_size or (4 if devices[0] == CPU else 64)
    print(
        f"Images per second, with {batch_size} on each device. In brackets is that speed divided "
        "by the plain loop's:\n"
    )
    _table(["Devices", "Eager", "Graphed"], scaling.rows(devices, batch_size, args.seconds))
    return int(any(each.has_failed for each in results))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Each row is printed when it is known, so that a hang shows where it happened."""
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|", flush=True)
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
    print()
