"""A block's weights and what goes with them: the update rule's memory, the kept weights, partial gradients."""

from collections.abc import Callable
from typing import Any

from retroprop.kernel.layout import Line
from retroprop.kernel.plan import Plan
from retroprop.kernel.products import Products, total_of
from retroprop.kernel.values import Array, Machine, Value, where


class State:
    def __init__(self, machine: Machine, plan: Plan, block: Any) -> None:
        self.machine, self.plan = machine, plan
        self._whole = machine.members_array("state", plan.real, block, plan.sections * plan.section_stride)
        self.weights, *self.memory, self.kept = map(self._section, range(plan.memory + 2))
        self._products, self._line = (Products(machine, plan, self.weights), Line(plan.section_size, plan.widest))

    def _section(self, number: Any) -> Array:
        return self._whole.after(number * self.plan.section_stride)

    def accumulator(self, part: Any, opens_batch: Any) -> Callable:
        """Adds gradients to one of the partial gradients."""
        partial = self._section(self.plan.memory + 2 + part)

        def accumulate(place: Any, gradient: Value, width: int, filled: int) -> None:
            partial.store(place, where(opens_batch, gradient, gradient + partial.load(place, width)), width)

        return accumulate

    def updater(self, settings: list[Any], share: Any, live: Any) -> Callable:
        """Applies the update rule, in the lanes that are `live`, to `share` times the gradient or the partial ones."""
        machine, formula, sections = self.machine, self.plan.formulas.update, [self.weights, *self.memory]
        known = formula.hoist(machine, dict(enumerate(settings, 2)))
        partials = [self._section(self.plan.memory + 2 + part) for part in range(self.plan.partials)]

        def update(place: Any, gradient: Value, width: int, filled: int) -> Value:
            if partials:
                gradient = total_of([partial.load(place, width) for partial in partials])
            w, *memory = (section.load(place, width) for section in sections)
            inputs = {0: w, 1: share * gradient} | dict(enumerate(memory, 2 + len(settings)))
            for section, new in zip(sections, results := formula(machine, known | inputs), strict=True):
                self._store_where(live, section, place, self._products.padded(new, width, filled), width)
            return results[0]

        return update

    def finite(self) -> Value:
        width = self._line.width
        zero_if_finite = self.machine.zero(width * self.weights.lanes)
        for v, _ in self._products.vectors(self._line):
            weights = self.weights.load(v * width, width)
            zero_if_finite.value += weights - weights
        return self._products.fold(zero_if_finite.value, lambda a, b: a + b, self.weights.lanes) == 0

    def keep(self, wanted: Value) -> None:
        width = self._line.width
        with self.machine.when(self.machine.any(wanted)):
            for v, _ in self._products.vectors(self._line):
                mask = wanted if self.weights.lanes > 1 else True
                self._store_where(mask, self.kept, v * width, self.weights.load(v * width, width), width)

    def _store_where(self, mask: Any, array: Array, place: Any, value: Value, width: int) -> None:
        if mask is not True:
            value = where(mask, value, array.load(place, width))
            self.machine.forget_loads()  # or the compiler makes a masked store, which takes AMD cores 20 cycles
        array.store(place, value, width)
