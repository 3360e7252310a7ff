"""What `Engine.check` found."""

from dataclasses import dataclass, field


@dataclass
class CheckReport:
    """The result of `Engine.check`. Print it to read it as text.

    Each difference is relative. It is the norm of the difference between the two gradients,
    divided by the norm of the gradient on one device.

    Attributes:
        devices: The names of the devices that were checked.
        in_sequence: The difference from one device that takes the same batches one after another,
            or None if that could not be compared.
        as_one_batch: The difference from one device that takes the batches joined into one, or
            None if that could not be compared.
        problems: What is wrong and what to do, by kind. The kinds are `"replication"`,
            `"sharding"`, `"inexact"`, `"not finite"`, `"no gradient"`, `"state"`, `"counts"`,
            `"validation"` and `"load"`.
        notes: What could not be compared, or could not be told from rounding, and why.
    """

    devices: list[str]
    in_sequence: float | None = None
    as_one_batch: float | None = None
    problems: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether no problem was found. An uneven `"load"` only costs time, so it is ignored."""
        return self.problems.keys() <= {"load"}

    @property
    def gradient_difference(self) -> float | None:
        """The larger of `in_sequence` and `as_one_batch`, or None if neither was measured."""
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
