"""A hook that logs pictures of the model's predictions to TensorBoard."""

import numpy as np

from dpengine.lidar import drawing, files
from dpengine.lidar.dataset import ScanDataset
from dpengine.lidar.steps import prediction_step
from dpengine.lidar.tables import per_class
from dpengine.parallel.batch.move import move
from dpengine.parallel.device.current import current_device
from dpengine.training.state import State


class Pictures:
    """A hook that draws one scan of `dataset` after each validation with `scoring_step`.

    It logs the view from above, the cloud in 3D, the confusion matrix and each class's IoU. With
    `tta`, it shows what `dataset.mirrored` predicts.
    """

    def __init__(self, dataset: ScanDataset, index: int = 0, *, tta: bool = False) -> None:
        scan, self._label_map = dataset.scans[index], dataset.label_map
        self._points = files.read_points(scan.points)
        self._truth = files.read_labels(scan.labels, self._label_map) if scan.labels else None
        self._views = dataset.mirrored(index)[: None if tta else 1]

    def on_evaluation(self, state: State) -> None:
        if not state.is_main:
            return
        label_map, prediction = self._label_map, self._predict(state)
        view = drawing.top_view(self._points, self._truth, prediction, label_map)
        state.log_image("val/top_view", np.array(view))
        seen = prediction >= 0
        upright = self._points[seen][:, [0, 2, 1]] * [1, 1, -1]  # TensorBoard's y points up
        state.log_points("val/cloud", upright, drawing.colors_of(prediction[seen], label_map))
        if "confusion" in state.scores:
            matrix = drawing.confusion_chart(state.scores["confusion"].numpy(), label_map.classes)
            state.log_image("val/confusion", np.array(matrix))
            bars = drawing.iou_chart(per_class(state.scores), label_map.colors)
            state.log_image("val/iou_by_class", np.array(bars))

    def _predict(self, state: State) -> drawing.Classes:
        # A model on MinkowskiEngine works on the current device, wherever its tensors are.
        with state.evaluating(), current_device(state.devices[0]):
            views = move(self._views, state.devices[0])
            return prediction_step(state.model, views).cpu().numpy()
