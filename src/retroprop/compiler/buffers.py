"""Reading and writing one vector of a tensor in memory."""

from typing import NamedTuple

from retroprop.compiler.graph import Affine, Axes, runs_along, step_along
from retroprop.compiler.layout import Layout
from retroprop.compiler.values import Array, Index, Value


class Place(NamedTuple):
    """One vector of a nest. It runs along `axis` from `start`, and only its first `filled` numbers are entries."""

    start: tuple[Index, ...]
    axis: int | None = None
    width: int = 1
    filled: int = 1

    def moved(self, steps: int) -> tuple[Index, ...]:
        return tuple(index + steps if axis == self.axis else index for axis, index in enumerate(self.start))


class Buffer(NamedTuple):
    """A tensor in memory. Booleans are held as whole numbers."""

    array: Array
    layout: Layout


class Access(NamedTuple):
    """A buffer, and how a nest's axes run through it."""

    array: Array
    layout: Layout
    axes: Axes

    @classmethod
    def of(cls, buffer: Buffer, axes: Axes) -> "Access":
        """A slice's start moves into the array, so that nests which differ only in that have the same code."""
        array, layout = buffer
        starts = [own.offset if isinstance(own, Affine) else 0 for own in axes]
        if not any(starts) or (layout.panels > 1 and starts[layout.axis or 0]):
            return cls(array, layout, axes)
        array = array.after(layout.offset([Index(start) for start in starts]))
        return cls(array, layout, tuple(own._replace(offset=0) if isinstance(own, Affine) else own for own in axes))

    def offset(self, index: tuple[Index, ...]) -> Index:
        own = [
            sum((index[axis] * step for axis, step in entry.terms), Index(entry.offset))
            if isinstance(entry, Affine)
            else index[entry]
            for entry in self.axes
        ]
        return self.layout.offset(own)

    def is_vector(self, place: Place) -> bool:
        return place.width > 1 and runs_along(self.axes, place.axis)

    def load(self, place: Place) -> Value:
        machine, offset = self.array.machine, self.offset(place.start)
        if not self.is_vector(place):
            return self.array.load(offset)
        if not self.layout.serves(self.axes, place.axis):
            numbers = [self.array.load(self.offset(place.moved(k))) for k in range(place.filled)]
            return machine.joined(numbers + [machine.constant(0, self.array.kind, 1)] * (place.width - place.filled))
        value = self.array.load(offset, place.width)
        return value if self._is_padded(place) else machine.padded(value, place.width, place.filled)

    def store(self, place: Place, value: Value) -> None:
        machine, offset = self.array.machine, self.offset(place.start)
        if place.width == 1:
            return self.array.store(offset, value)
        value = machine.fit(value, self.array.kind, place.width)
        if not self.layout.serves(self.axes, place.axis):
            for k in range(place.filled):
                self.array.store(self.offset(place.moved(k)), machine.shuffle(value, value, [k]))
        elif self._is_padded(place):
            self.array.store(offset, machine.padded(value, place.width, place.filled), place.width)
        else:
            self.array.store(offset, machine.shuffle(value, value, list(range(place.filled))), place.filled)

    def _is_padded(self, place: Place) -> bool:
        """Whether the rest of the vector is the line's padding, and not its further entries."""
        entry = self.axes[self.layout.axis or 0]
        return place.filled == place.width or (isinstance(entry, int) and step_along(entry, place.axis) == 1)
