"""JAX on the work of `research.py`. Each run is one jitted call, with `vmap` over the nets."""

import numpy as np

from experiments.benchmarks.peers import stacked

_MOST_NUMBERS_DRAWN = 2**18  # at once, so that they stay in the cache


def jax_runs(task, nets, updates, moments=0, teacher=None, feedback=()):
    """Ways that may be fastest, by name. Each returns the nets' final first matrix, and what it recorded.

    With a `teacher`, each net draws Gaussian rows x, and learns sigmoid(x @ teacher).
    """
    ways = {"scan": (None, 1), "unrolled scan": (None, 4)}
    if teacher is not None:
        ways = {"threefry": ("threefry2x32", 1), "rbg": ("unsafe_rbg", 1), "rbg, unrolled": ("unsafe_rbg", 4)}
    return {name: _run(task, nets, updates, moments, teacher, feedback, *way) for name, way in ways.items()}


def _run(task, nets, updates, moments, teacher, feedback, generator, unroll):
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", False)

    @jax.custom_vjp
    def back_through(a, w, b):
        return a @ w

    back_through.defvjp(lambda a, w, b: (a @ w, (a, b)), lambda kept, delta: (delta @ kept[1], kept[0].T @ delta, None))

    def loss(parameters, fixed, a, y):
        for k, (w, u) in enumerate(zip(parameters[::2], parameters[1::2], strict=True)):
            a = jax.nn.sigmoid((back_through(a, w, fixed[k - 1]) if fixed and k else a @ w) + u)
        return 0.5 * ((a - y) ** 2).sum() / len(y)

    def steps(parameters, fixed, batches):
        def step(parameters, batch):
            gradients = jax.grad(loss)(parameters, fixed, *batch)
            return [w - task.lr * g for w, g in zip(parameters, gradients, strict=True)], None

        return jax.lax.scan(step, parameters, batches, unroll=unroll)[0]

    def on_the_table(parameters, fixed, _):
        table = jnp.asarray(task.x), jnp.asarray(task.y)
        batches = [part.reshape(-1, task.batch, part.shape[1]) for part in table]
        epochs = updates // len(batches[0]) // max(moments, 1)

        def to_the_next_moment(parameters, _):
            parameters = jax.lax.fori_loop(0, epochs, lambda _, own: steps(own, fixed, batches), parameters)
            return parameters, (loss(parameters, (), *table), parameters) if moments else None

        return jax.lax.scan(to_the_next_moment, parameters, length=max(moments, 1))

    def on_fresh_rows(parameters, fixed, key):
        most = max(1, _MOST_NUMBERS_DRAWN // (len(nets) * task.batch * task.sizes[0]))
        length = next(n for n in range(min(most, updates), 0, -1) if updates % n == 0)

        def draw_and_learn(parameters, key):
            x = jax.random.normal(key, (length, task.batch, task.sizes[0]))
            return steps(parameters, fixed, (x, jax.nn.sigmoid(x @ teacher))), None

        return jax.lax.scan(draw_and_learn, parameters, jax.random.split(key, updates // length))

    train = on_the_table if teacher is None else on_fresh_rows
    start = [jnp.asarray((part.mT if k % 2 == 0 else part).numpy()) for k, part in enumerate(stacked(nets))]
    keys = jax.random.split(jax.random.key(0, impl=generator), len(nets))
    given = (start, [jnp.asarray(b.numpy()) for b in feedback], keys)
    if len(nets) == 1:
        given = jax.tree.map(lambda part: part[0], given)
    compiled = jax.jit(jax.vmap(train) if len(nets) > 1 else train)

    def run():
        parameters, history = jax.tree.map(np.asarray, compiled(*given))
        return parameters[0].reshape(start[0].shape).swapaxes(-1, -2), history

    return run
