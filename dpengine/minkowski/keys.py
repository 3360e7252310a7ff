"""The key by which a coordinate manager knows a set of coordinates."""

from collections.abc import Sequence

from dpengine.errors import UsageError
from dpengine.sparse.pyramid import Level


class CoordinateMapKey:
    """The name by which a `CoordinateManager` knows one set of coordinates.

    You usually take it from a tensor's `coordinate_map_key`.

    Args:
        tensor_stride: A list with the stride along each axis. A single number means something else:
            it is the number of coordinate columns, and makes an empty key for
            `CoordinateManager.union_map` to fill.
        string_id: A name that separates sets of coordinates with the same stride.
    """

    def __init__(self, tensor_stride: int | Sequence[int], string_id: str = "") -> None:
        self._level: Level | None = None
        if isinstance(tensor_stride, int):
            self._columns = tensor_stride
        else:
            self.set_key(tensor_stride, string_id)

    @property
    def level(self) -> Level:
        if self._level is None:
            raise UsageError("This CoordinateMapKey is not set. Use a tensor's coordinate_map_key.")
        return self._level

    def set_key(self, tensor_stride: Sequence[int], string_id: str = "") -> None:
        self._level, self._columns = Level(tuple(tensor_stride), string_id), len(tensor_stride) + 1

    def is_key_set(self) -> bool:
        return self._level is not None

    def get_key(self) -> tuple[list[int], str]:
        return self.get_tensor_stride(), self.level.name

    def get_tensor_stride(self) -> list[int]:
        return list(self.level.strides)

    def get_coordinate_size(self) -> int:
        return self._columns

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CoordinateMapKey) and self._level == other._level

    def __hash__(self) -> int:
        return hash(self._level)

    def __repr__(self) -> str:
        return f"CoordinateMapKey{self.get_key() if self._level else '(not set)'}"
