"""Reads and writes point clouds as KITTI's .bin, PLY, PCD, LAS and LAZ.

All but .bin need the extra `clouds`, whose libraries are imported only when they are used.
"""

from dpengine.lidar.formats.cloud import PointCloud
from dpengine.lidar.formats.source import MAX_POINTS
from dpengine.lidar.formats.suffixes import SUFFIXES, read_cloud, write_cloud

__all__ = ["MAX_POINTS", "SUFFIXES", "PointCloud", "read_cloud", "write_cloud"]
