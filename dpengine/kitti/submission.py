"""Packs predictions as a submission to the SemanticKITTI benchmark."""

import re
import time
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from dpengine.errors import UsageError
from dpengine.kitti.folders import Scan, Split
from dpengine.kitti.names import listed, shown
from dpengine.lidar.output import open_output
from dpengine.log import logger

_MAX_DESCRIPTION_BYTES = 10_000


@contextmanager
def submission_writer(
    path: Path, split: Split, description: Path | None = None
) -> Iterator[Callable[[Scan, bytes], None]]:
    """Writes a zip for the benchmark's server, which appears only once it is complete."""
    if split.name != "test":
        raise UsageError("A submission holds the test split. Use --split test, or --out for --zip.")
    if path.suffix != ".zip":
        raise UsageError(f"A submission's name must end in .zip, which {path} doesn't.")
    if split.missing_sequences:
        raise UsageError(
            f"A submission must cover {listed(split.missing_sequences)} too. Add those scans, or "
            "write the others' predictions with --out alone."
        )
    if split.is_partial:
        warnings.warn(
            f"The benchmark's server expects {split.official_size} predictions, and this "
            f"submission will have {len(split.scans)}. `dpengine kitti check` shows the gaps.",
            stacklevel=3,
        )
    text = _read_description(description) if description else b""
    if not re.search(rb"^name:.*\S", text, re.MULTILINE):
        logger.info(
            'The leaderboard will list this method as "Anonymous". To name it, give '
            '--description FILE, a text file with the lines "name: ...", "pdf url: ..." and '
            '"code url: ..."'
        )
    with open_output(path) as file, zipfile.ZipFile(file, "w") as archive:

        def add(name: str, contents: bytes = b"") -> None:
            entry = zipfile.ZipInfo(name, time.localtime()[:6])
            entry.external_attr = 0o100644 << 16 if contents else 0o40755 << 16 | 0x10  # the mode
            archive.writestr(entry, contents, zipfile.ZIP_DEFLATED if contents else None)

        if text:
            add("description.txt", text)
        add("sequences/")  # the server looks for the folders' own entries
        for sequence in dict.fromkeys(shown(scan.sequence) for scan in split.scans):
            add(f"sequences/{sequence}/")
            add(f"sequences/{sequence}/predictions/")
        yield lambda scan, contents: add(_entry_name(scan), contents)


def _entry_name(scan: Scan) -> str:
    """The server knows each frame by six digits, however the user's copy is named."""
    folder, stem = scan.prediction_name.rpartition("/")[0], scan.points.stem
    return f"{folder}/{f'{int(stem):06}' if stem.isdecimal() else stem}.label"


def _read_description(path: Path) -> bytes:
    """As plain UTF-8 lines, so that a byte-order mark can't hide the first key from the server."""
    if not path.is_file() or path.stat().st_size > _MAX_DESCRIPTION_BYTES:
        raise UsageError(
            f"--description takes a text file of up to {_MAX_DESCRIPTION_BYTES:,} bytes, which "
            f'{path} is not. Write a line such as "name: My method" into one.'
        )
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it with that encoding.") from None
    return "".join(f"{line.strip()}\n" for line in lines if line.strip()).encode()
