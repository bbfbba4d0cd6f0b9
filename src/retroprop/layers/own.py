"""`Layer`: a user's own forward and hand-derived backward."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from retroprop.formulas.by_hand import with_backward


class Layer(nn.Module):
    """A module with a hand-derived backward, both in ordinary torch operations.

    `forward(*inputs)` returns one tensor. `backward(error, output, *inputs)` takes the error ∂E/∂output, and
    returns a pair: ∂E/∂input, or a tuple of them for several inputs; and ∂E/∂parameter for each parameter by
    name, summed over the rows. A layer without parameters may leave that second part out. The autograd way
    uses only `forward`.

    >>> import torch, retroprop as rp
    >>> class Gain(rp.Layer):
    ...     def __init__(self, size):
    ...         super().__init__()
    ...         self.gain = torch.nn.Parameter(torch.ones(size))
    ...     def forward(self, x):
    ...         return x * self.gain
    ...     def backward(self, error, output, x):
    ...         return error * self.gain, {"gain": (error * x).sum(0)}
    >>> rp.check_gradients(Gain(2), [[1.0, 2.0]], [[0.0, 0.0]]).verdict
    'pass'
    """

    def backward(self, error: Tensor, output: Tensor, *inputs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} needs backward(error, output, *inputs) for the delta way")

    def __init_subclass__(cls) -> None:
        """Hooks, pruning among them, stay outside the operation."""
        super().__init_subclass__()
        if "forward" in vars(cls):
            forward = cls.forward

            def as_one_operation(self: Layer, *inputs: Any, **options: Any) -> Any:
                if any(isinstance(value, Tensor) for value in options.values()):  # a tensor by name is an input too
                    bound = inspect.signature(forward).bind(self, *inputs, **options)
                    bound.apply_defaults()
                    inputs, options = bound.args[1:], bound.kwargs
                    if any(isinstance(value, Tensor) for value in options.values()):
                        raise TypeError(f"{cls.__name__}.forward must be able to take its tensors by position")

                def own_forward(*given: Any) -> Tensor:
                    return forward(self, *given[: len(inputs)], **options)

                def own_backward(error: Tensor, output: Tensor, *given: Any) -> list[Any]:
                    return self._errors_of(self.backward(error, output, *given[: len(inputs)], **options), inputs)

                return with_backward(self, own_forward, own_backward, *inputs, *self._own_tensors().values())

            as_one_operation.__wrapped__ = forward  # type: ignore[attr-defined]
            cls.forward = as_one_operation

    def _own_tensors(self) -> dict[str, Tensor]:
        """Its parameters by name, as `forward` sees them: a pruned one is its product with the mask."""
        found = {}
        for name in dict(self.named_parameters()):
            path, _, last = name.removesuffix("_orig").rpartition(".")
            part = self.get_submodule(path)
            if not name.endswith("_orig") or not hasattr(part, f"{last}_mask"):
                found[name] = self.get_parameter(name)
            else:  # an inner layer renews its product only when it is called
                product = self.get_parameter(name) * getattr(part, f"{last}_mask") if path else getattr(self, last)
                found[name.removesuffix("_orig")] = product
        return found

    def _errors_of(self, returned: Any, inputs: tuple) -> list[Any]:
        """What `backward` returned, as one entry for each input and then for each parameter."""
        is_pair = isinstance(returned, tuple | list) and len(returned) == 2 and isinstance(returned[1], Mapping)
        errors, gradients = returned if is_pair else (returned, {})
        errors, own = list(errors) if isinstance(errors, tuple | list) else [errors], self._own_tensors()
        who = f"{type(self).__name__}.backward"
        if returned is None:
            raise ValueError(f"{who} returned nothing; is a `return` missing?")
        errors += [None] * (len(inputs) - len(errors))
        if len(errors) != len(inputs) or gradients.keys() != own.keys():
            raise ValueError(
                f"{who} must return ∂E/∂input for {len(inputs)} input(s), and a dict with the gradients of {list(own)}"
            )
        found = [*errors, *(gradients[name] for name in own)]
        names = [*(f"input {k}" for k in range(len(inputs))), *map(repr, own)]
        for name, given, error in zip(names, [*inputs, *own.values()], found, strict=True):
            if not (error is None or isinstance(error, Tensor)):
                raise ValueError(f"{who} returned a {type(error).__name__} for {name}, which needs a tensor")
            if error is not None and isinstance(given, Tensor) and error.shape != given.shape:
                raise ValueError(
                    f"{who} returned shape {tuple(error.shape)} for {name}, which has {tuple(given.shape)}"
                )
        return found
