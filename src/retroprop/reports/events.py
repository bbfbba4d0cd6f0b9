"""A run's folder and its log. It adds to torch's writer a graph without tracing, and one hyperparameter schema."""

import time
from collections.abc import Mapping, Sequence
from itertools import count
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto import attr_value_pb2, event_pb2, graph_pb2, summary_pb2
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2
from torch.utils.tensorboard import FileWriter, summary

from retroprop.formulas.catalogue import name_of
from retroprop.networks.architecture import sizes_text
from retroprop.training.config import Config
from retroprop.training.problem import Problem

_BUCKETS = 24
_MOST_HISTOGRAM_VALUES = 8192
# TensorBoard takes one schema for a whole log folder, so every run and sweep declares the same one.
_TEXTS_OF_ANY_RUN = ("method", "layers", "activation", "optimizer", "loss", "kind")
_TEXT_SETTINGS = (*_TEXTS_OF_ANY_RUN, "feedback", "learning_rule", "schedule", "by_layer", "axes")
_CONFIG_NUMBERS = ("lr", "momentum", "weight_decay", "l1", "clip_norm", "epochs", "updates")
_NUMBER_SETTINGS = (*_CONFIG_NUMBERS, "batch_size", "init_scale", "seed")
_SHOWN_FIRST = ("layers", "lr", "method", "optimizer", "seed", "axes")
_METRICS = ("loss", "validation_loss", "accuracy", "r2", "converged")


def claim_folders(parent: str | Path, names: Sequence[str]) -> list[Path]:
    """New folders with these names, or all with the first suffix -2, -3, … that is free."""
    parent = Path(parent).expanduser()
    try:
        parent.mkdir(parents=True, exist_ok=True)
        for number in count(1):
            folders = [parent / (name if number == 1 else f"{name}-{number}") for name in names]
            if not any(folder.exists() for folder in folders) and all(map(_created, folders)):
                break
    except OSError as error:
        raise ValueError(f"cannot write logs under {str(parent)!r}: {error.strerror}") from error
    return folders


def _created(folder: Path) -> bool:
    try:
        folder.mkdir()
    except FileExistsError:  # another process was quicker
        return False
    return True


def describe(problem: Problem, recipe: Config) -> dict[str, Any]:
    """A run's hyperparameters, under the schema's names."""
    architecture, module = problem.architecture, problem.module and problem.module.module
    numbers = {name: getattr(recipe, name) for name in _CONFIG_NUMBERS}
    return {
        "method": recipe.method,
        "layers": sizes_text(architecture.sizes) if architecture else type(module).__name__,
        "activation": architecture and ", ".join(dict.fromkeys(layer.activation.name for layer in architecture.layers)),
        "optimizer": recipe.optimizer.name,
        "loss": recipe.loss.name,
        "batch_size": recipe.batch_rows(problem.rows),
        "feedback": recipe.feedback,
        "learning_rule": recipe.learning_rule and name_of(recipe.learning_rule, "custom"),
        "schedule": recipe.schedule and name_of(recipe.schedule, getattr(recipe.schedule, "shape", "custom")),
        "by_layer": ", ".join(f"{name} {dict(v)}" for name, v in numbers.items() if isinstance(v, Mapping)) or None,
        **numbers,
    }


class EventFile:
    """One run's log, through torch's writer. A failure to write surfaces at the next call, or at `flush`."""

    def __init__(self, folder: Path) -> None:
        self._writer = FileWriter(str(folder.absolute()))

    def __enter__(self) -> "EventFile":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        try:
            self.flush()
        finally:
            self._writer.close()

    def flush(self) -> None:
        self._writer.flush()

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        """In one record: with a record for each, as `add_scalar` makes, a small net's log takes twice as long."""
        self._summary(step, [{"tag": tag, "simple_value": value} for tag, value in values.items()])

    def histograms(self, step: int, tensors: Mapping[str, np.ndarray]) -> None:
        """Of the finite values, or of an even sample of many. TensorBoard keeps them as float32."""
        for tag, values in tensors.items():
            sample = values.ravel()[:: values.size // _MOST_HISTOGRAM_VALUES | 1].astype(np.float64)
            if len(sample := np.clip(sample[np.isfinite(sample)], -3e38, 3e38)):
                edges = np.linspace(sample.min(), sample.max(), _BUCKETS + 1)
                self._writer.add_summary(summary.histogram(tag, sample, edges), step)

    def image(self, step: int, tag: str, png: bytes, width: int, height: int) -> None:
        """`add_image` takes pixels, and would encode the PNG file a second time."""
        image = {"encoded_image_string": png, "width": width, "height": height, "colorspace": 4}
        self._summary(step, [{"tag": tag, "image": image}])

    def bands(self, charts: Mapping[str, Sequence[str]]) -> None:
        """By title, the tags of a band's low edge, middle and high edge. The Custom Scalars tab draws them."""
        margins = {title: ["Margin", [middle, low, high]] for title, (low, middle, high) in charts.items()}
        self._writer.add_summary(summary.custom_scalars({"quantiles": margins}), 0)

    def graph(self, problem: Problem) -> None:
        """A stack of dense layers is drawn layer by layer, and any other module as one node with its parameters."""
        graph = graph_pb2.GraphDef(versions={"producer": 22})

        def node(name: str, operation: str, shape: Sequence[int], *inputs: str) -> str:
            shapes = attr_value_pb2.AttrValue(list={"shape": [{"dim": [{"size": size} for size in shape]}]})
            graph.node.add(name=name, op=operation, input=inputs, attr={"_output_shapes": shapes})
            return name

        a, shape = node("input", "Input", (-1, *problem.training.x.shape[1:])), (-1, *problem.training.y.shape[1:])
        for k, layer in enumerate(problem.architecture.layers if problem.architecture else (), 2):
            parameters = [node(f"layer_{k}/weights", "Parameter", (layer.outputs, layer.inputs))]
            if layer.has_bias:
                parameters.append(node(f"layer_{k}/thresholds", "Parameter", (layer.outputs,)))
            s = node(f"layer_{k}/sum", "Linear", (-1, layer.outputs), a, *parameters)
            a = node(f"layer_{k}/activation", layer.activation.name, (-1, layer.outputs), s)
        if problem.module and not problem.architecture:
            named = problem.module.parameters.items()
            parameters = [node(f"parameters/{name.replace('.', '/')}", "Parameter", part.shape) for name, part in named]
            a = node("forward", type(problem.module.module).__name__, shape, a, *parameters)
        node("output", "Output", shape, a)
        self._writer.add_event(event_pb2.Event(graph_def=graph.SerializeToString()))

    def hyperparameters(self, settings: Mapping[str, Any]) -> None:
        kinds = dict.fromkeys(_TEXT_SETTINGS, api_pb2.DATA_TYPE_STRING)
        kinds |= dict.fromkeys(_NUMBER_SETTINGS, api_pb2.DATA_TYPE_FLOAT64)
        schema = api_pb2.Experiment(
            hparam_infos=[
                {"name": name, "type": kind, "differs": name in _SHOWN_FIRST} for name, kind in kinds.items()
            ],
            metric_infos=[{"name": {"tag": tag}} for tag in _METRICS],
        )
        values = {
            name: {"string_value": str(value)} if name in _TEXT_SETTINGS else {"number_value": float(value)}
            for name, value in settings.items()
            if (name in _TEXT_SETTINGS and value is not None) or (name in _NUMBER_SETTINGS and isinstance(value, Real))
        }
        # TensorBoard merges runs of one group name. With none, it names each by its path in the log folder.
        start = plugin_data_pb2.SessionStartInfo(hparams=values, start_time_secs=time.time())
        for tag, content in (
            (metadata.EXPERIMENT_TAG, {"experiment": schema}),
            (metadata.SESSION_START_INFO_TAG, {"session_start_info": start}),
        ):
            plugin = metadata.create_summary_metadata(plugin_data_pb2.HParamsPluginData(**content))
            self._summary(0, [{"tag": tag, "metadata": plugin, "tensor": metadata.NULL_TENSOR}])

    def _summary(self, step: int, values: list[dict]) -> None:
        if values:
            self._writer.add_summary(summary_pb2.Summary(value=values), step)
