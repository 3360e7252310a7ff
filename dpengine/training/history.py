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
    """Every number that a run has logged, as a read-only mapping of tags to lists of values.

    `Engine.fit` returns it. A tag is the name of one series of values, such as `"train/loss"`.

    Example:
        ```python
        import torch

        import dpengine as dp

        batches = [(torch.randn(4, 8), torch.randn(4, 1)) for _ in range(4)]
        history = dp.Engine(torch.nn.Linear(8, 1), loss=torch.nn.MSELoss()).fit(batches)
        print(history.steps("train/loss"), history["train/loss"])
        history.to_csv("history.csv")
        ```
    """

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
        """List the steps at which a tag was logged.

        Args:
            tag: The name of the series.

        Returns:
            One step number for each value in `history[tag]`.

        Raises:
            KeyError: If nothing was logged under `tag`.
        """
        return self._series[tag][0].tolist()

    def after(self, tag: str, count: int) -> tuple[list[int], list[float]]:
        """Read only the newer part of a series.

        Args:
            tag: The name of the series.
            count: How many values to skip at its start.

        Returns:
            A pair of lists, with the steps and the values that remain.

        Raises:
            KeyError: If nothing was logged under `tag`.
        """
        steps, values = self._series[tag]
        return steps[count:].tolist(), values[count:].tolist()

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write a CSV file with a row for each step and a column for each tag.

        If a tag was logged several times in one step, its cell holds the last value.

        Args:
            path: The local file to write.

        Raises:
            UsageError: If `path` is a URL.
        """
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
