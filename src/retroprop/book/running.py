"""Runs the book's experiments."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from retroprop.book import datasets, logs
from retroprop.book.contents import EXPERIMENTS
from retroprop.book.lesson import Lesson
from retroprop.book.results import Result
from retroprop.networks.architecture import Architecture, sizes_text
from retroprop.networks.initialisation import checked_seed
from retroprop.networks.inputs import checked_device, float64_device
from retroprop.reports.events import claim_folders
from retroprop.training.config import check_count, check_rate
from retroprop.training.interruption import Interrupted


def run(name: str, **options: Any) -> Result:
    """Runs one experiment of `EXPERIMENTS`, with `run_all`'s options.

    >>> all(check.agrees for check in run("minimum").checks)
    True
    """
    return next(run_all([name], **options))


def run_all(
    names: Sequence[str] = (),
    *,
    seed: int = 0,
    seeds: int | None = None,
    layers: Sequence[int] | None = None,
    lr: float | None = None,
    epochs: int | None = None,
    device: str = "cpu",
    proben1: str | Path | None = None,
    log_dir: str | Path | None = None,
    progress: bool | None = None,
) -> Iterator[Result]:
    """Checks the options at once, and then yields each experiment's result, in the book's order.

    Without names it runs all but those on request. `layers`, `lr` and `epochs` replace the book's settings.
    `seeds` is how many starts the success rates are measured on: by default as many as are quick, and 0 for none.
    `proben1` is a folder with diabetes1.dt. Each experiment gets a new folder under `log_dir`, for
    TensorBoard and its figures. Ctrl-C raises `rp.Interrupted`, whose `result` is the experiment that it cut short.
    """
    chosen = _chosen([names] if isinstance(names, str) else names, proben1 is not None)
    if layers is not None:
        layers = _checked_layers(layers, chosen)
    if lr is not None:
        check_rate(lr)
    check_count("epochs", epochs, optional=True)
    check_count("seeds", seeds, least=0, optional=True)
    shared: dict[str, Any] = {
        "seeds": seeds,
        "seed": checked_seed(seed),
        "device": float64_device(checked_device(device)),
        "proben1": _diabetes_file(proben1) if "diabetes" in chosen else None,
        "progress": progress,
    }
    given = {"layers": layers, "lr": lr, "epochs": epochs}
    return _teach([_lesson(name, given, shared) for name in chosen], log_dir)


def _chosen(names: Sequence[str], has_proben1: bool) -> list[str]:
    if unknown := [name for name in names if name not in EXPERIMENTS]:
        raise ValueError(f"unknown experiment {unknown[0]!r}: use one of {', '.join(EXPERIMENTS)}")
    wanted = set(names) or {name for name, experiment in EXPERIMENTS.items() if not experiment.on_request}
    if has_proben1 and "diagnosis" in wanted:
        wanted.add("diabetes")
    return [name for name in EXPERIMENTS if name in wanted]


def _checked_layers(layers: Sequence[int], chosen: list[str]) -> tuple[int, ...]:
    sizes = Architecture.of(layers).sizes
    own_sizes = {name: own for name in chosen if (own := EXPERIMENTS[name].layers)}
    if not own_sizes:
        raise ValueError(f"layers cannot be set for {', '.join(chosen)}: name an experiment such as xor")
    for name, own in own_sizes.items():
        if (own[0], own[-1]) != (sizes[0], sizes[-1]):
            advice = "; name only the experiments that they are for" if len(own_sizes) > 1 else ""
            raise ValueError(
                f"the layers of {name} start with {own[0]} and end with {own[-1]}, like {sizes_text(own)}, "
                f"so {sizes_text(sizes)} does not fit{advice}"
            )
    return sizes


def _diabetes_file(folder: str | Path | None) -> Path:
    if folder is None:
        raise ValueError("diabetes needs proben1, a folder that holds PROBEN1's diabetes1.dt")
    path = Path(folder) / "diabetes1.dt"
    x, y = datasets.proben1(path).test
    if (x.shape[1], y.shape[1]) != (8, 2):
        raise ValueError(f"{str(path)!r} is not diabetes1, which has 8 inputs and 2 outputs")
    return path


def _lesson(name: str, given: dict[str, Any], shared: dict[str, Any]) -> Lesson:
    experiment = EXPERIMENTS[name]
    own = {setting: getattr(experiment, setting) for setting in given}
    changed = {key: value for key, value in given.items() if value not in (None, own[key])}
    return Lesson(Result(name, experiment.about), changed=list(changed), **own | changed, **shared)


def _teach(lessons: list[Lesson], log_dir: str | Path | None) -> Iterator[Result]:
    for lesson in lessons:
        result = lesson.result
        if log_dir is not None:
            [result.log_dir] = claim_folders(log_dir, [result.name])
        try:
            resolve_name(f"retroprop.book.chapters.{EXPERIMENTS[result.name].function}")(lesson)
            _conclude(lesson)
        except KeyboardInterrupt:
            result.interrupted = True
            raise Interrupted(result) from None
        yield result


def _conclude(lesson: Lesson) -> None:
    """A sweep frees the interpreter's lock, so the figures are drawn meanwhile."""
    with ThreadPoolExecutor(1) as painter:
        saved = lesson.result.log_dir and painter.submit(logs.save, lesson.result, lesson.main_runs, lesson.filmed)
        for survey in lesson.surveys:
            survey()
        if saved:
            saved.result()
