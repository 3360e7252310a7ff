"""SemanticKITTI (Behley et al., ICCV 2019): its scans and labels, and steps for the Engine."""

from dpengine.kitti.augmentation import Augmentation
from dpengine.kitti.dataset import SemanticKitti
from dpengine.kitti.labels import CLASSES, LabelMap
from dpengine.kitti.pictures import Pictures
from dpengine.kitti.steps import prediction_step, scoring_step, training_step
from dpengine.kitti.synthetic import write_synthetic
from dpengine.kitti.tables import score_table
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
