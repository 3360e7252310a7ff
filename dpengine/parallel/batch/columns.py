"""Telling a tuple of samples from a tuple of fields.

`collate_fn=lambda samples: tuple(zip(*samples))` gives one tuple for each field, with an item for
each sample. Such a tuple is called a column here. A tuple of views or of states looks much alike.
"""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor

from dpengine.errors import InexactWarning
from dpengine.parallel.batch.containers import entries, is_collated_text, leaves, rebuild
from dpengine.parallel.batch.markers import Marker, Samples

_MOST_FIELDS = 4  # a longer tuple of like items, beside as many labels, is taken for samples
_CHANNELS = (1, 2, 3, 4)


def readings(batch: Any) -> list[Any]:
    """The batch as it is, and with any columns marked as samples. The likelier one is first."""
    fields = entries(batch) or {}
    columns = {key: field for key, field in fields.items() if _may_be_column(field)}
    if len(lengths := set(map(len, columns.values()))) != 1:
        return [batch]
    marked = rebuild(batch, {k: Samples(x) if k in columns else x for k, x in fields.items()})
    is_long, has_images = min(lengths) > _MOST_FIELDS, any(map(_are_images, columns.values()))
    has_labels = any(not _is_array(column[0]) for column in columns.values())
    if has_labels and (has_images or is_long):
        return [marked, batch]
    is_ragged = any(len({x.shape for x in _arrays(each)}) > 1 for each in columns.values())
    is_possible = has_images or is_long or is_ragged or len(columns) == len(fields)
    return [batch, marked] if is_possible else [batch]


def question_fields(batch: Any) -> None:
    """Warn of a batch that can be split field by field, but looks as if its items were samples."""
    fields = list((entries(batch) or {}).values())
    if len(fields) < 2 or not (arrays := _arrays(fields)):
        return
    are_columns = all(map(_may_be_column, fields)) and len(set(map(len, fields))) == 1
    if are_columns and len(fields[0]) > 1:
        is_unclear = any(_are_images(x) or not _arrays(x) for x in fields)
    else:  # the list of samples that collate_fn=list gives
        are_records = isinstance(batch, list | tuple) and entries(fields[0]) is not None
        is_unclear = are_records and _are_alike(fields) and _are_images(arrays)
    if is_unclear:
        warnings.warn(
            "The batch seems to hold single samples, but each tensor in it is cut along its first "
            "axis. In collate_fn, wrap each list or tuple of samples in dp.Samples(value), or wrap "
            "the batch in dp.Fields(batch) to say that this is right.",
            InexactWarning,
            stacklevel=2,
        )


def _are_alike(items: Iterable[Any]) -> bool:
    """Whether they could be samples of one data set: they differ only in sizes and values."""
    return len(set(map(_kind, items))) == 1


def _kind(item: Any) -> object:
    if isinstance(item, Tensor | np.ndarray):
        return item.ndim, item.dtype
    return float if isinstance(item, int | float) else type(item)


def _may_be_column(field: Any) -> bool:
    if type(field) is not tuple or not _are_alike(field) or field[0] is None:
        return False
    return is_collated_text(field) or not any(isinstance(x, Marker) for x in leaves(field))


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.ndim > 0


def _arrays(value: Any) -> list[Any]:
    return [x for x in leaves(value) if _is_array(x) and not getattr(x, "is_nested", False)]


def _are_images(items: Iterable[Any]) -> bool:
    return all(_is_array(x) and x.ndim == 3 and len(x) in _CHANNELS for x in items)
