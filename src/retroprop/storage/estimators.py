"""A fitted estimator, to and from a header and tensors."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from retroprop.formulas.activations import Activation
from retroprop.formulas.updates import UpdateRule
from retroprop.storage.container import Tensors
from retroprop.storage.formulas import reference, resolve
from retroprop.storage.nets import pack_net, unpack_net
from retroprop.tables.estimators.coding import ClassCoding, NumberCoding
from retroprop.tables.estimators.encoding import Encoding
from retroprop.tables.estimators.models import Classifier, Regressor
from retroprop.tables.estimators.preparation import Preparation
from retroprop.tables.reading.columns import Columns

_OF_THE_MACHINE = ("device", "n_jobs", "log_dir", "progress")  # a file does not choose these for its reader


def pack_estimator(estimator: Classifier | Regressor, tensors: Tensors) -> dict[str, Any]:
    check_is_fitted(estimator)
    columns, coding = estimator.preparation_.columns, estimator.coding_
    options = {name: _plain(value) for name, value in estimator.get_params().items() if name not in _OF_THE_MACHINE}
    header = {
        "net": pack_net(estimator.net_, tensors),
        "options": options,
        "columns": columns.to_json() if columns else None,
        "encoding": asdict(estimator.preparation_.encoding),
        "features": estimator.n_features_in_,
        "feature_names": _plain(getattr(estimator, "feature_names_in_", None)),
    }
    if isinstance(coding, NumberCoding):
        return header | {"numbers": asdict(coding)}
    classes = [
        {"dtype": labels.dtype.str, "labels": _plain(labels.astype(str) if labels.dtype.kind in "mMS" else labels)}
        for labels in coding.classes
    ]
    return header | {"classes": classes}


def unpack_estimator(header: dict[str, Any], tensors: Tensors, own: Sequence[Any]) -> Classifier | Regressor:
    options = {name: _restored(value, own) for name, value in header["options"].items() if name not in _OF_THE_MACHINE}
    estimator: Any
    if "numbers" in header:
        estimator = Regressor(**options)
        estimator.coding_ = NumberCoding(**header["numbers"])
    else:
        estimator = Classifier(**options)
        estimator.coding_ = ClassCoding([_labels(**stored) for stored in header["classes"]])
    columns = Columns.from_json(header["columns"]) if header["columns"] else None
    estimator.preparation_ = Preparation(columns, Encoding(**header["encoding"]))
    estimator.net_, estimator.n_features_in_ = unpack_net(header["net"], tensors, own), header["features"]
    if header["feature_names"] is not None:
        estimator.feature_names_in_ = np.array(header["feature_names"], object)
    wanted = (estimator.preparation_.encoding.width, estimator.coding_.width)
    if any((member.sizes[0], member.sizes[-1]) != wanted for member in estimator.net_.members):
        raise ValueError("its nets do not fit its columns")
    return estimator


def _labels(labels: list, dtype: str) -> np.ndarray:
    return np.array(labels, str if np.dtype(dtype).kind == "U" else dtype)


def _plain(value: Any) -> Any:
    """As JSON can hold it."""
    if isinstance(value, Activation | UpdateRule):
        return {"formula": reference(value)}
    if isinstance(value, dict):
        return {"pairs": _plain(list(value.items()))}
    if isinstance(value, np.random.RandomState):
        return None
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple | range | set | frozenset):
        return [_plain(item) for item in value]
    if not isinstance(value, str | int | float | None):
        raise ValueError(f"a saved file holds text and numbers, and cannot hold {value!r}")
    return value


def _restored(value: Any, own: Sequence[Any]) -> Any:
    if isinstance(value, dict):
        return resolve(value["formula"], own) if "formula" in value else dict(value["pairs"])
    if isinstance(value, list):
        items = [_restored(item, own) for item in value]
        return items if any(isinstance(item, dict) for item in items) else tuple(items)
    return value
