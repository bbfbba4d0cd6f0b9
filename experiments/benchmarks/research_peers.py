"""JAX on the work of `research.py`. Each run is one jitted call, and is written in the ways that may be fastest."""

from functools import partial
from itertools import product

import numpy as np

from experiments.benchmarks.peers import stacked

_MOST_NUMBERS_DRAWN = 2**18  # at once, so that they stay in the cache


def jax_runs(task, nets, updates, moments=0, teacher=None, feedback=None):
    """By name, calls that return the members' final first matrix, and their recorded losses and weights.

    With a `teacher`, each member draws Gaussian rows x, and learns sigmoid(x @ teacher).
    """
    import jax

    jax.config.update("jax_enable_x64", False)
    layouts = ("vmap", "members last") if len(nets) > 1 else ("vmap",)
    generators = (None,) if teacher is None else ("threefry2x32", "unsafe_rbg")
    build = partial(_run, task, nets, updates, moments, teacher, feedback)
    return {", ".join(filter(None, way)): build(*way) for way in product(layouts, generators)}


def _run(task, nets, updates, moments, teacher, feedback, layout, generator):
    import jax
    import jax.numpy as jnp

    # With the members on the last axis, XLA fills its vectors with them, and a product is written out as a sum.
    is_last, members = layout == "members last", len(nets)
    lanes = (members,) if is_last else ()

    def times(a, w):
        return (a[..., None, :] * w).sum(-3) if is_last else a @ w

    def losses(parameters, fixed, a, y):
        for k, (w, u) in enumerate(zip(parameters[::2], parameters[1::2], strict=True)):
            if fixed and k:
                held = jax.lax.stop_gradient(a)
                a = jax.nn.sigmoid(times(held, w) + u + back_through(a, fixed[k - 1]))
            else:
                a = jax.nn.sigmoid(times(a, w) + u)
        return 0.5 * ((a - y) ** 2).sum((0, 1)) / len(y)

    @jax.custom_vjp
    def back_through(a, b):
        """It is zero, so the forward pass pays nothing for the path through B."""
        return jnp.zeros((len(a), b.shape[0], *lanes))

    back_through.defvjp(lambda a, b: (back_through(a, b), b), lambda b, delta: (times(delta, b), None))

    def steps(parameters, fixed, batches):
        def step(parameters, batch):
            gradients = jax.grad(lambda own: losses(own, fixed, *batch).sum())(parameters)
            return [w - task.lr * g for w, g in zip(parameters, gradients, strict=True)], None

        return jax.lax.scan(step, parameters, batches)[0]

    def on_the_table(parameters, fixed, _):
        table = [jnp.asarray(part)[..., None] if is_last else jnp.asarray(part) for part in (task.x, task.y)]
        batches = [part.reshape(-1, task.batch, *part.shape[1:]) for part in table]
        epochs = updates // len(batches[0]) // max(moments, 1)

        def to_the_next_moment(parameters, _):
            parameters = jax.lax.fori_loop(0, epochs, lambda _, own: steps(own, fixed, batches), parameters)
            return parameters, (losses(parameters, (), *table), parameters) if moments else None

        return jax.lax.scan(to_the_next_moment, parameters, length=max(moments, 1))

    def on_fresh_rows(parameters, fixed, key):
        most = max(1, _MOST_NUMBERS_DRAWN // (members * task.batch * task.sizes[0]))
        length = next(n for n in range(min(most, updates), 0, -1) if updates % n == 0)

        def draw_and_learn(parameters, key):
            x = jax.random.normal(key, (length, task.batch, task.sizes[0], *lanes))
            y = jax.nn.sigmoid(times(x, jnp.asarray(teacher)[..., None] if is_last else teacher))
            return steps(parameters, fixed, (x, y)), None

        return jax.lax.scan(draw_and_learn, parameters, jax.random.split(key, updates // length))

    train = on_the_table if teacher is None else on_fresh_rows
    start = [(part.mT if k % 2 == 0 else part).numpy() for k, part in enumerate(stacked(nets))]
    given = [start, [b.numpy() for b in feedback or ()], jax.random.key(0, impl=generator)]
    if is_last:
        given[:2] = jax.tree.map(lambda part: np.moveaxis(part, 0, -1), given[:2])
    elif members == 1:
        given[:2] = jax.tree.map(lambda part: part[0], given[:2])
    else:
        train, given[2] = jax.vmap(train), jax.random.split(given[2], members)
    compiled, given = jax.jit(train), jax.tree.map(jnp.asarray, given)

    def run():
        parameters, history = jax.tree.map(np.asarray, compiled(*given))
        first = np.moveaxis(parameters[0], -1, 0) if is_last else parameters[0].reshape(members, *start[0].shape[1:])
        return first.swapaxes(-1, -2), history

    return run
