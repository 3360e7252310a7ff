"""SemanticKITTI (Behley et al., ICCV 2019): its files, its scoring, and steps for the Engine."""

from dpengine.kitti.dataset import SemanticKitti, collate
from dpengine.kitti.labels import CLASSES, IGNORED
from dpengine.kitti.scoring import accuracy, class_iou, confusion_matrix, mean_iou, score_table
from dpengine.kitti.steps import prediction_step, scoring_step, training_step
from dpengine.kitti.synthetic import write_synthetic

__all__ = [
    "CLASSES",
    "IGNORED",
    "SemanticKitti",
    "accuracy",
    "class_iou",
    "collate",
    "confusion_matrix",
    "mean_iou",
    "prediction_step",
    "score_table",
    "scoring_step",
    "training_step",
    "write_synthetic",
]
