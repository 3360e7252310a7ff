"""Building blocks for networks."""

from dpengine.minkowski.missing import module_getattr
from dpengine.minkowski.modules import resnet_block

__all__ = ["resnet_block"]
__getattr__ = module_getattr(__name__)
