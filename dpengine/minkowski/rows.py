"""What sparse tensors and tensor fields have in common: a row of features for each coordinate."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from dpengine.errors import UsageError
from dpengine.minkowski.enums import SparseTensorQuantizationMode as Mode
from dpengine.minkowski.keys import CoordinateMapKey
from dpengine.minkowski.manager import CoordinateManager, dimension_of
from dpengine.minkowski.missing import no_attribute, unsupported
from dpengine.minkowski.sharing import default_manager
from dpengine.parallel.device.transfer import to_device
from dpengine.sparse.grid import Grid
from dpengine.sparse.ops.grids import rows_by_cloud
from dpengine.sparse.ops.groups import Reduction
from dpengine.sparse.tensor import require_features

Operation = Callable[[Tensor, Any], Tensor]

_REDUCTIONS: dict[Mode, Reduction] = {
    Mode.RANDOM_SUBSAMPLE: "first",
    Mode.NO_QUANTIZATION: "first",
    Mode.UNWEIGHTED_AVERAGE: "mean",
    Mode.UNWEIGHTED_SUM: "sum",
    Mode.MAX_POOL: "max",
}


def _operator(operation: Operation, in_place: Operation | None = None) -> Callable[..., Any]:
    def method(self: "Rows", other: Any) -> "Rows":
        if isinstance(other, Rows):
            if not self.has_rows_of(other):
                return self._merged(other, operation)
            other = other.features
        if in_place is None:
            return self.with_features(operation(self.features, other))
        in_place(self.features, other)
        return self

    return method


class Rows(ABC):
    """The base class of `SparseTensor` and `TensorField`."""

    features: Tensor
    quantization_mode: Mode

    @property
    @abstractmethod
    def coordinates(self) -> Tensor: ...

    @property
    @abstractmethod
    def coordinate_manager(self) -> CoordinateManager: ...

    @abstractmethod
    def with_features(self, features: Tensor) -> Self:
        """Other features on the same coordinates."""

    @abstractmethod
    def origins(self) -> tuple[Grid, Tensor]:
        """A grid with one row for each cloud, and the row in that grid of each of our rows."""

    def has_rows_of(self, other: "Rows") -> bool:
        mine, theirs = self.coordinates, other.coordinates
        return mine is theirs or (mine.dtype == theirs.dtype and torch.equal(mine, theirs))

    def _merged(self, other: "Rows", operation: Operation) -> "Rows":
        raise UsageError(
            f"{self} and {other} have different coordinates. Only sparse tensors can be combined "
            "then: call sparse() on a field first."
        )

    __add__, __iadd__ = _operator(operator.add), _operator(operator.add, operator.iadd)
    __sub__, __isub__ = _operator(operator.sub), _operator(operator.sub, operator.isub)
    __mul__, __imul__ = _operator(operator.mul), _operator(operator.mul, operator.imul)
    __truediv__ = _operator(operator.truediv)
    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Self:
        return self.with_features(-self.features)

    def __pow__(self, exponent: Any) -> Self:
        return self.with_features(self.features**exponent)

    def __len__(self) -> int:
        return len(self.features)

    @property
    def F(self) -> Tensor:  # noqa: N802
        return self.features

    @property
    def C(self) -> Tensor:  # noqa: N802
        return self.coordinates

    # These are private in MinkowskiEngine, but published models use them.
    _F = property(lambda self: self.features, lambda self, x: setattr(self, "features", x))
    _C = property(lambda self: self.coordinates)
    _manager = property(lambda self: self.coordinate_manager)

    @property
    def dimension(self) -> int:
        """The number of spatial axes. `D` is the same."""
        return self.coordinates.shape[1] - 1

    D = dimension

    @property
    def shape(self) -> torch.Size:
        return self.features.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.features.dtype

    @property
    def device(self) -> torch.device:
        return self.features.device

    @property
    def requires_grad(self) -> bool:
        return self.features.requires_grad

    def size(self) -> torch.Size:
        return self.features.shape

    def get_device(self) -> int:
        return self.features.get_device()

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.features.requires_grad_(requires_grad)
        return self

    def float(self) -> Self:
        """Convert the features to float32. Unlike torch's method, this works in place.

        Returns:
            This tensor.
        """
        self.features = self.features.float()
        return self

    def double(self) -> Self:
        """Convert the features to float64. Unlike torch's method, this works in place.

        Returns:
            This tensor.
        """
        self.features = self.features.double()
        return self

    def detach(self) -> Self:
        """Detach the features from autograd. Unlike torch's method, this works in place.

        Returns:
            This tensor.
        """
        self.features = self.features.detach()
        return self

    @property
    def decomposition_permutations(self) -> list[Tensor]:
        """A list with the row indices of each cloud, in the tensor's order."""
        return rows_by_cloud(self.coordinates, self.origins()[0])

    _batchwise_row_indices = decomposition_permutations  # published models use this name too

    @property
    def decomposed_coordinates(self) -> list[Tensor]:
        """A list with the coordinates of each cloud, without the column of cloud numbers."""
        return [self.coordinates[rows, 1:] for rows in self.decomposition_permutations]

    @property
    def decomposed_features(self) -> list[Tensor]:
        """A list with the features of each cloud."""
        return [self.features[rows] for rows in self.decomposition_permutations]

    @property
    def decomposed_coordinates_and_features(self) -> tuple[list[Tensor], list[Tensor]]:
        """The pair of `decomposed_coordinates` and `decomposed_features`."""
        return self.decomposed_coordinates, self.decomposed_features

    def coordinates_at(self, batch_index: int) -> Tensor:
        """Select the coordinates of one cloud.

        Args:
            batch_index: The cloud's number.

        Returns:
            Its rows of (x, y, ...).
        """
        return self.coordinates[self.coordinates[:, 0] == batch_index, 1:]

    def features_at(self, batch_index: int) -> Tensor:
        """Select the features of one cloud.

        Args:
            batch_index: The cloud's number.

        Returns:
            Its rows of features.
        """
        return self.features[self.coordinates[:, 0] == batch_index]

    def coordinates_and_features_at(self, batch_index: int) -> tuple[Tensor, Tensor]:
        """Select the coordinates and the features of one cloud.

        Args:
            batch_index: The cloud's number.

        Returns:
            The results of `coordinates_at` and `features_at`.
        """
        return self.coordinates_at(batch_index), self.features_at(batch_index)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            raise no_attribute(type(self).__name__, name)


def reduction_of(mode: Mode) -> Reduction:
    if mode not in _REDUCTIONS:
        raise unsupported(f"quantization_mode={mode}")
    return _REDUCTIONS[mode]


def read_arguments(
    features: Tensor,
    coordinates: Tensor | None,
    key: CoordinateMapKey | None,
    manager: CoordinateManager | None,
    device: torch.device | str | int | None,
) -> tuple[Tensor, Tensor | None, CoordinateManager]:
    """A constructor's features and coordinates on their device, and its manager."""
    if not isinstance(features, Tensor):
        raise UsageError(f"Features must be a torch tensor, not {type(features).__name__}.")
    if (coordinates is None) == (key is None) or (key is not None and manager is None):
        raise UsageError("Give either coordinates, or a key together with its coordinate_manager.")
    if device is not None:
        features = to_device(features, torch.empty(0, device=device).device)  # "cuda" gets an index
    if coordinates is None:
        assert manager is not None
        return features, None, manager
    dimension = dimension_of(coordinates)
    require_features(features, coordinates)
    return features, to_device(coordinates, features.device), manager or default_manager(dimension)
