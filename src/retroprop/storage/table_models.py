"""Any model of a table, with the note of how `retroprop fit` read that table, to and from a header and tensors."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from retroprop.storage.container import Tensors
from retroprop.storage.estimators import pack_estimator, unpack_estimator
from retroprop.storage.nets import pack_net, unpack_net
from retroprop.tables.estimators.book_recipe import BookModel, BookScaling, Output
from retroprop.tables.estimators.mixed import MixedModel
from retroprop.tables.estimators.models import Classifier, Regressor
from retroprop.tables.reading.columns import Columns

TableModel = Classifier | Regressor | MixedModel | BookModel
_BOOK_OPTIONS = ("hidden_layers", "lr", "epochs", "categorical", "ignore", "random_state", "method")


def pack_table_model(model: TableModel, tensors: Tensors) -> dict[str, Any]:
    header: dict[str, Any] = {"origin": model.origin_} if hasattr(model, "origin_") else {}
    if isinstance(model, BookModel):
        book = {"scaling": asdict(model.scaling_), "lr": model.lr_, "epochs": model.epochs_}
        options = {name: getattr(model, name) for name in _BOOK_OPTIONS}
        return header | {"book": book, "options": options, "net": pack_net(model.net_, tensors)}
    if not isinstance(model, MixedModel):
        return header | pack_estimator(model, tensors)
    header |= {"tasks": model.tasks_, "estimators": []}
    for k, estimator in enumerate(model.estimators_):
        its_tensors: Tensors = {}
        header["estimators"].append(pack_estimator(estimator, its_tensors))
        tensors |= {f"{k}.{name}": tensor for name, tensor in its_tensors.items()}
    return header


def unpack_table_model(header: dict[str, Any], tensors: Tensors, own: Sequence[Any]) -> TableModel:
    model: Any
    if "book" in header:
        model = _unpack_book_model(header, tensors, own)
    elif "estimators" in header:
        parts = [unpack_estimator(part, _under(f"{k}.", tensors), own) for k, part in enumerate(header["estimators"])]
        model = MixedModel.of(parts, header["tasks"])
    else:
        model = unpack_estimator(header, tensors, own)
    if "origin" in header:
        model.origin_ = header["origin"]
    return model


def _unpack_book_model(header: dict[str, Any], tensors: Tensors, own: Sequence[Any]) -> BookModel:
    model: Any = BookModel(**{name: header["options"][name] for name in _BOOK_OPTIONS})
    book, stored = header["book"], header["book"]["scaling"]
    outputs = [Output(**output) for output in stored["outputs"]]
    model.scaling_ = BookScaling(Columns.from_json(stored["columns"]), stored["ranges"], stored["means"], outputs)
    model.net_, model.lr_, model.epochs_ = unpack_net(header["net"], tensors, own), book["lr"], book["epochs"]
    if (model.net_.sizes[0], model.net_.sizes[-1]) != model.scaling_.widths:
        raise ValueError("its net does not fit its columns")
    return model


def _under(prefix: str, tensors: Tensors) -> Tensors:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
