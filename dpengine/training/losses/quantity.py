"""`Mean` and `Sum`: values that know how to merge across devices and batches."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dpengine.errors import UsageError
from dpengine.parallel.batch.move import move
from dpengine.parallel.batch.registry import BatchType, register_batch_type
from dpengine.parallel.device.transfer import read
from dpengine.training.losses.deferred import Deferred, compute

Number = Tensor | float


class Term(NamedTuple):
    kind: Literal["Mean", "Sum", "WholeBatch", "Metric", "tensor"]
    value: Any
    count: Any = 1


class Quantity:
    """A sum of terms, each of which merges by its own rule. Adding `Mean`s and `Sum`s gives one."""

    __array_ufunc__ = None  # makes numpy's scalars defer to the operators here

    def __init__(self, terms: Sequence[Term], finish: Callable[[Any], Any] | None = None) -> None:
        self.terms = tuple(terms)
        self.finish = finish

    @property
    def value(self) -> Any:
        """The sum of the terms. After `dp.gather`, this is the loss to call `backward` on."""
        first, *rest = (
            _whole([t]).value if isinstance(t.value, Deferred) else t.value for t in self.terms
        )
        return sum(rest, first)

    def __add__(self, other: "Quantity | Number") -> "Quantity":
        if not isinstance(other, Quantity | Tensor | Real):
            return NotImplemented
        if isinstance(other, Real) and other == 0:  # where sum() starts
            return self
        return Quantity([*self._operands(), *as_quantity(other)._operands()])

    def __mul__(self, factor: Number) -> "Quantity":
        if not isinstance(factor, Tensor | Real):
            return NotImplemented
        return Quantity([term._replace(value=term.value * factor) for term in self._operands()])

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> "Quantity":
        return self * -1

    def __sub__(self, other: "Quantity | Number") -> "Quantity":
        return self + -other

    def __rsub__(self, other: Number) -> "Quantity":
        return -self + other

    def __truediv__(self, divisor: Number) -> "Quantity":
        return self * (1 / divisor)

    def __repr__(self) -> str:
        return " + ".join(
            f"Mean({value!r}, {count!r})" if kind == "Mean" else f"{kind}({value!r})"
            for kind, value, count in self.terms
        )

    def _operands(self) -> tuple[Term, ...]:
        if self.terms[0].kind == "Metric":
            raise UsageError("A Metric can't be added or scaled. Report it under its own name.")
        if self.finish:
            raise UsageError("A Sum with `finish` can't be added or scaled. Do so inside `finish`.")
        return self.terms


class Mean(Quantity):
    """A mean together with its count, so that shards of different sizes merge exactly.

    Return it from a step function, as the loss or as a value to report. The means of all shards
    are weighted by their counts. Terms can be added and scaled, as in
    `dp.Mean(a, points) + 0.4 * dp.Mean(b, boxes)`.

    Return the same terms for every batch. Use `dp.Mean(0.0, 0)` for a term that does not apply.

    Args:
        value: The mean over this shard, as a tensor or a number.
        count: The number of items that the mean is over, such as `len(x)` or `mask.sum()`. With a
            count of 0, the term is left out, even if its value is NaN.

    Raises:
        UsageError: If `value` is not a tensor or a number, or if `count` is not one number. A
            negative or infinite count raises it when the terms are merged.

    Example:
        ```python
        import torch

        import dpengine as dp

        def step(model, batch):
            x, target = batch
            errors = (model(x) - target).abs()
            return dp.Mean(errors.mean(), errors.numel())

        batches = [(torch.randn(n, 8), torch.randn(n, 1)) for n in (3, 100)]
        dp.Engine(torch.nn.Linear(8, 1), ["cpu", "cpu"], step=step).fit(batches)
        ```
    """

    def __init__(self, value: Number, count: Number) -> None:
        is_single = count.numel() == 1 if isinstance(count, Tensor) else isinstance(count, Real)
        if not is_single:
            raise UsageError(
                f"Mean's count must be one number, such as len(x) or mask.sum(), not {count!r}."
            )
        count = count.detach().reshape(()) if isinstance(count, Tensor) else float(count)
        super().__init__([Term("Mean", _checked(value, "Mean"), count)])


class Sum(Quantity):
    """A value that is added up over devices and batches.

    Return it from a step function, as the loss or as a value to report.

    Args:
        value: The sum over this shard, as a number or a tensor. A reported tensor may have any
            shape, such as that of a confusion matrix.
        finish: A function that turns the total into a score, or into a mapping of scores. A `Sum`
            with `finish` cannot be scaled or added to other terms.

    Raises:
        UsageError: If `value` is not a tensor or a number.

    Example:
        ```python
        import torch

        import dpengine as dp

        def step(model, batch):
            x, labels = batch
            cells = 3 * labels + model(x).argmax(1)
            confusion = torch.bincount(cells, minlength=9).view(3, 3)
            return {"accuracy": dp.Sum(confusion, finish=lambda total: total.trace() / total.sum())}

        batches = [(torch.randn(n, 8), torch.randint(3, (n,))) for n in (3, 100)]
        print(dp.Engine(torch.nn.Linear(8, 3), ["cpu", "cpu"]).evaluate(batches, step))
        ```
    """

    def __init__(self, value: Number, finish: Callable[[Any], Any] | None = None) -> None:
        super().__init__([Term("Sum", _checked(value, "Sum"))], finish)


def as_quantity(value: Any) -> Quantity:
    return value if isinstance(value, Quantity) else Quantity([Term("tensor", value)])


def require_same_terms(name: str, known: Sequence[str], terms: Sequence[Any]) -> None:
    """Terms are matched by position, which is only sound if each batch has the same ones."""
    kinds = [term.kind for term in terms]
    if kinds != list(known):
        raise UsageError(
            f"{name!r} is {' + '.join(known)} for one batch but {' + '.join(kinds)} for another. "
            "Return the same terms every time, with dp.Mean(0.0, 0) for one that doesn't apply."
        )


def checked_count(count: float) -> float:
    if not 0 <= count < float("inf"):
        raise UsageError(f"Mean's count must be finite and not negative, but one is {count}.")
    return count


def _checked(value: Any, kind: str) -> Any:
    if isinstance(value, np.ndarray):
        return torch.tensor(value)
    if not isinstance(value, Tensor | Real):
        raise UsageError(f"{kind} takes a tensor or a number, not a {type(value).__name__}.")
    return value


def _move(quantity: Quantity, device: torch.device) -> Quantity:
    return Quantity([move(term, device) for term in quantity.terms], quantity.finish)


def _join(quantities: Sequence[Quantity]) -> Quantity:
    for quantity in quantities:
        require_same_terms("A value", [term.kind for term in quantities[0].terms], quantity.terms)
    columns = zip(*(quantity.terms for quantity in quantities), strict=True)
    return Quantity(list(map(_merge, columns)), quantities[0].finish)


def _whole(terms: Sequence[Term]) -> Term:
    return Term("tensor", compute([term.value for term in terms]) * terms[0].value.factor)


def _merge(terms: Sequence[Term]) -> Term:
    if isinstance(terms[0].value, Deferred):
        return _whole(terms)
    if terms[0].kind == "Sum":
        return Term("Sum", sum(term.value for term in terms))
    counts = [term.count for term in terms]
    device = next((count.device for count in counts if isinstance(count, Tensor)), None)
    counts = list(map(checked_count, read(counts, device) if device else counts))
    total = sum(counts)
    shares = [term.value * (n / total) for term, n in zip(terms, counts, strict=True) if n]
    return Term(terms[0].kind, sum(shares), total)


register_batch_type(Quantity, BatchType(move=_move, join=_join))
