"""SemanticKITTI (Behley et al., ICCV 2019): its scans and labels, and steps for the Engine."""

from dpengine.kitti.classes import CLASSES
from dpengine.kitti.dataset import SemanticKitti
from dpengine.kitti.evaluation import scoring_step
from dpengine.kitti.synthetic import write_synthetic
from dpengine.lidar.augmentation import Augmentation
from dpengine.lidar.label_map import LabelMap
from dpengine.lidar.pictures import Pictures
from dpengine.lidar.steps import prediction_step, training_step
from dpengine.lidar.tables import score_table
from dpengine.sparse.samples import collate
from dpengine.sparse.voxels import IGNORED

__all__ = [
    "CLASSES",
    "IGNORED",
    "Augmentation",
    "LabelMap",
    "Pictures",
    "SemanticKitti",
    "collate",
    "prediction_step",
    "score_table",
    "scoring_step",
    "training_step",
    "write_synthetic",
]
