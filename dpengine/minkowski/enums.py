"""MinkowskiEngine's enumerations. Those that choose its algorithms have no effect here."""

from enum import Enum, IntEnum


class SparseTensorQuantizationMode(Enum):
    """How the features of rows that fall into the same voxel are merged.

    Attributes:
        RANDOM_SUBSAMPLE: Keep the first row. Despite the name, nothing is random.
        UNWEIGHTED_AVERAGE: Take the mean.
        UNWEIGHTED_SUM: Take the sum.
        NO_QUANTIZATION: For rows that are known to be distinct. Of duplicates, the first is kept.
        MAX_POOL: Take the maximum of each channel.
        SPLAT_LINEAR_INTERPOLATION: Not supported. Call `TensorField.splat` instead.
    """

    RANDOM_SUBSAMPLE = 0
    UNWEIGHTED_AVERAGE = 1
    UNWEIGHTED_SUM = 2
    NO_QUANTIZATION = 3
    MAX_POOL = 4
    SPLAT_LINEAR_INTERPOLATION = 5


class SparseTensorOperationMode(Enum):
    """Which coordinate manager a new tensor gets, if it is given none.

    Attributes:
        SEPARATE_COORDINATE_MANAGER: A new one. This is the default.
        SHARE_COORDINATE_MANAGER: The shared manager of the current thread.
    """

    SEPARATE_COORDINATE_MANAGER = 0
    SHARE_COORDINATE_MANAGER = 1


class RegionType(IntEnum):
    """The shape of a kernel.

    Attributes:
        HYPER_CUBE: Every cell of the box. This is the default.
        HYPER_CROSS: Only the cells on the axes through the centre. The sizes must be odd. A
            MinkowskiEngine checkpoint with such kernels loads, but gives other outputs.
        CUSTOM: Not supported.
    """

    HYPER_CUBE = 0
    HYPER_CROSS = 1
    CUSTOM = 2


class PoolingMode(IntEnum):
    """The `mode` of a global pooling layer.

    The members that it takes are named like `GLOBAL_MAX_POOLING_DEFAULT`, with `SUM`, `AVG` or
    `MAX` in the middle. The endings `DEFAULT`, `KERNEL` and `PYTORCH_INDEX` all do the same.
    """

    LOCAL_SUM_POOLING = 0
    LOCAL_AVG_POOLING = 1
    LOCAL_MAX_POOLING = 2
    GLOBAL_SUM_POOLING_DEFAULT = 3
    GLOBAL_AVG_POOLING_DEFAULT = 4
    GLOBAL_MAX_POOLING_DEFAULT = 5
    GLOBAL_SUM_POOLING_KERNEL = 6
    GLOBAL_AVG_POOLING_KERNEL = 7
    GLOBAL_MAX_POOLING_KERNEL = 8
    GLOBAL_SUM_POOLING_PYTORCH_INDEX = 9
    GLOBAL_AVG_POOLING_PYTORCH_INDEX = 10
    GLOBAL_MAX_POOLING_PYTORCH_INDEX = 11


class MinkowskiAlgorithm(IntEnum):
    """MinkowskiEngine's choice between speed and memory, which has no effect here."""

    DEFAULT = 0
    MEMORY_EFFICIENT = 1
    SPEED_OPTIMIZED = 2


class CoordinateMapType(IntEnum):
    """MinkowskiEngine's choice of a device for coordinates, which has no effect here."""

    CPU = 0
    CUDA = 1


class GPUMemoryAllocatorType(IntEnum):
    """MinkowskiEngine's choice of a memory allocator, which has no effect here."""

    PYTORCH = 0
    CUDA = 1
