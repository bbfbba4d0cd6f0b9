"""A setting that has a number for each layer, such as lr={"layers.0": 0.1, "layers.1": 0.01}."""

from collections.abc import Sequence


class ByLayer(dict[str, float]):
    """Keys name a submodule or a parameter. The longest key that fits decides, and "" fits all."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def for_each(self, names: Sequence[str], option: str) -> list[float | None]:
        """One number for each of these parameters, or None where no key fits."""
        for key in self:
            if not any(_fits(key, name) for name in names):
                raise ValueError(f"{option} names {key!r}, but the net's parameters are {', '.join(names)}")
        keys = [max((key for key in self if _fits(key, name)), key=len, default=None) for name in names]
        return [None if key is None else self[key] for key in keys]


def _fits(key: str, name: str) -> bool:
    return not key or name.removesuffix("_orig") == key or f"{name}.".startswith(f"{key}.")
