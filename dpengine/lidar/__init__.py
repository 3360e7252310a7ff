"""Segmentation of labelled point clouds: the parts that don't depend on one data set.

A scan is one point cloud, with a row of x, y, z and remission (the strength of the returned light)
for each point. `dpengine.kitti` builds on this package.
"""

from dpengine.lidar.classified import score_classes
from dpengine.lidar.crops import RandomCrops
from dpengine.lidar.formats import PointCloud, read_cloud, write_cloud
from dpengine.lidar.label_map import LabelMap
from dpengine.lidar.steps import prediction_step, scoring_step, training_step
from dpengine.lidar.tables import score_table
from dpengine.lidar.tiles import predict_cloud
from dpengine.sparse.samples import collate, make_sample
from dpengine.sparse.voxels import IGNORED

__all__ = [
    "IGNORED",
    "LabelMap",
    "PointCloud",
    "RandomCrops",
    "collate",
    "make_sample",
    "predict_cloud",
    "prediction_step",
    "read_cloud",
    "score_classes",
    "score_table",
    "scoring_step",
    "training_step",
    "write_cloud",
]
