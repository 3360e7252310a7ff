"""Every number that a run has logged."""

import csv
import os
from array import array
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from dpengine.atomic import replacing
from dpengine.errors import UsageError


class History(Mapping[str, list[float]]):
    """Values by tag: `history["train/loss"]` lists them, `history.steps(tag)` says when."""

    def __init__(self) -> None:
        self._series: dict[str, tuple[array[int], array[float]]] = {}

    def __getitem__(self, tag: str) -> list[float]:
        return self._series[tag][1].tolist()

    def __contains__(self, tag: object) -> bool:
        return tag in self._series

    def __iter__(self) -> Iterator[str]:
        return iter(self._series)

    def __len__(self) -> int:
        return len(self._series)

    def __repr__(self) -> str:
        last = ", ".join(f"{tag}={values[-1]:.4g}" for tag, (_, values) in self._series.items())
        return f"History({last})"

    def steps(self, tag: str) -> list[int]:
        return self._series[tag][0].tolist()

    def after(self, tag: str, count: int) -> tuple[list[int], list[float]]:
        """The steps and the values that follow the tag's first `count`."""
        steps, values = self._series[tag]
        return steps[count:].tolist(), values[count:].tolist()

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write a row for each step and a column for each tag, with the last value of that step."""
        if "://" in str(path):
            raise UsageError(f"{path} is a URL. Write the CSV file to a local path.")
        columns = [dict(zip(*series, strict=True)) for series in self._series.values()]
        steps = sorted(set[int]().union(*columns))
        header = ["step", *map(_as_text, self)]
        encoding = "utf-8" if "".join(header).isascii() else "utf-8-sig"  # Excel needs the mark
        with (
            replacing(Path(path).expanduser()) as partial,
            partial.open("w", encoding=encoding, errors="backslashreplace", newline="") as file,
        ):
            writer = csv.writer(file)
            writer.writerow(header)
            writer.writerows([step, *(each.get(step) for each in columns)] for step in steps)

    def record(self, tag: str, step: int, value: float) -> None:
        if tag not in self._series:
            self._series[tag] = (array("q"), array("d"))
        steps, values = self._series[tag]
        values.append(value)
        steps.append(step)

    def state_dict(self) -> dict[str, tuple[Tensor, Tensor]]:
        return {
            tag: (
                torch.frombuffer(steps, dtype=torch.int64).clone(),
                torch.frombuffer(values, dtype=torch.float64).clone(),
            )
            for tag, (steps, values) in self._series.items()
        }

    def load_state_dict(self, state: dict[str, tuple[Tensor, Tensor]]) -> None:
        self._series = {
            tag: (array("q", steps.tolist()), array("d", values.tolist()))
            for tag, (steps, values) in state.items()
        }


def _as_text(tag: str) -> str:
    """An apostrophe keeps a spreadsheet from reading a tag as a formula, a number or a date."""
    return tag if tag[:1].isalpha() or tag.startswith("_") else f"'{tag}"
