"""A hook that logs pictures of the model's predictions to TensorBoard."""

import numpy as np

from dpengine.lidar import charts, drawing
from dpengine.lidar.dataset import ScanDataset
from dpengine.lidar.steps import prediction_step
from dpengine.lidar.tables import per_class
from dpengine.parallel.batch.move import move
from dpengine.parallel.device.current import current_device
from dpengine.training.state import State


class Pictures:
    """A hook that draws the prediction for one scan on TensorBoard, after each validation.

    It logs the view from above and the cloud in 3D. If validation uses `scoring_step`, it also logs
    the confusion matrix and each class's IoU.

    Args:
        dataset: A `SemanticKitti` data set, with or without labels.
        index: The place of the scan in the data set.
        tta: Use test-time augmentation: average the predictions for the scan's four mirror images.
    """

    def __init__(self, dataset: ScanDataset, index: int = 0, *, tta: bool = False) -> None:
        cloud, self._label_map = dataset.read(index), dataset.label_map
        self._points = cloud.points
        self._truth = cloud.labels if dataset.scans[index].labels else None
        self._views = dataset.mirrored(index)[: None if tta else 1]

    def on_evaluation(self, state: State) -> None:
        if not state.is_main:
            return
        label_map, prediction = self._label_map, self._predict(state)
        cards = drawing.top_view_cards(self._points, self._truth, prediction, label_map)
        # The Images tab limits a picture's width, and the Time Series tab its height too.
        state.log_image("val/top_view", np.vstack([np.array(card) for card in cards.values()]))
        for name, card in cards.items():
            state.log_image(f"overview/view/{name}", np.array(card))
        seen = prediction >= 0
        upright = self._points[seen][:, [0, 2, 1]] * [1, 1, -1]  # TensorBoard's y points up
        state.log_points(
            "val/cloud", upright, drawing.colors_of(prediction[seen], label_map.colors)
        )
        if "confusion" in state.scores:
            matrix = charts.confusion_chart(state.scores["confusion"].numpy(), label_map.classes)
            state.log_image("val/confusion", np.array(matrix))
            ious = per_class(state.scores)
            state.log_image("val/iou_by_class", np.array(charts.iou_chart(ious, label_map.colors)))
            # A browser shows every name in full, whatever its length and script.
            rows = [f"{n:>5}  {iou:.3f}  {name}" for n, (name, iou) in enumerate(ious.items())]
            state.log_text("val/classes", "\n".join(["class  IoU    name", *rows]))

    def _predict(self, state: State) -> drawing.Classes:
        # A model on MinkowskiEngine works on the current device, wherever its tensors are.
        with state.evaluating(), current_device(state.devices[0]):
            views = move(self._views, state.devices[0])
            return prediction_step(state.model, views).cpu().numpy()
