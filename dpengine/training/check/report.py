"""What `Engine.check` found."""

from dataclasses import dataclass, field


@dataclass
class CheckReport:
    """Differences are the norm of the gradients' difference over the norm of one device's."""

    devices: list[str]
    in_sequence: float | None = None
    """From one device that takes the same batches one after another."""
    as_one_batch: float | None = None
    """From one device that takes them joined into one batch; None if they can't be compared so."""
    problems: dict[str, str] = field(default_factory=dict)
    """What is wrong and what to do, by kind: "replication", "sharding", "inexact", "not finite",
    "no gradient", "state", "counts", "validation" or "load"."""
    notes: list[str] = field(default_factory=list)
    """What could not be compared, or could not be told from rounding, and why."""

    @property
    def ok(self) -> bool:
        """Whether training is correct. An uneven "load" only costs time, so it doesn't count."""
        return self.problems.keys() <= {"load"}

    @property
    def gradient_difference(self) -> float | None:
        """The larger of the two differences."""
        measured = [each for each in (self.in_sequence, self.as_one_batch) if each is not None]
        return max(measured, default=None)

    def __str__(self) -> str:
        differences = {"in sequence": self.in_sequence, "as one batch": self.as_one_batch}
        return "\n".join(
            [
                f"Checked {', '.join(self.devices)} against one device",
                *(
                    f"  Relative gradient difference from the same samples {how}: {difference:.1e}"
                    for how, difference in differences.items()
                    if difference is not None
                ),
                *(f"  Note: {note}" for note in self.notes),
                *(f"  Problem ({kind}): {text}" for kind, text in self.problems.items()),
                *(["  No problem found"] if not self.problems else []),
            ]
        )
