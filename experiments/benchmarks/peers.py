"""The peers, each written the way that runs fastest in it. Each returns a racer for a task."""

import ctypes
import ctypes.util
import warnings

import numpy as np
import torch
from torch import nn


def sequential(net):
    """The same layers, shared, in a plain nn.Sequential."""
    return nn.Sequential(*(part for layer in net.layers for part in (layer, nn.Sigmoid())))


def torch_loop(task):
    x, y = (torch.from_numpy(part).split(task.batch) for part in (task.x, task.y))

    def run(epochs):
        net = sequential(task.net())
        optimizer = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[task.optimizer](net.parameters(), task.lr)
        for _ in range(epochs):
            for inputs, targets in zip(x, y, strict=True):
                optimizer.zero_grad()
                (nn.functional.mse_loss(net(inputs), targets, reduction="sum") * (0.5 / task.batch)).backward()
                optimizer.step()
        return net[0].weight.detach().numpy()

    return run


def stacked(nets):
    return [torch.stack(group).detach() for group in zip(*(net.parameters() for net in nets), strict=True)]


def torch_vmap(task, nets, device="cpu"):
    x, y = (torch.from_numpy(part).to(device).split(task.batch) for part in (task.x, task.y))
    start = stacked(nets)

    def loss(parameters, a, targets):
        for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
            a = torch.sigmoid(nn.functional.linear(a, weight, bias))
        return 0.5 * ((a - targets) ** 2).sum() / task.batch

    gradient = torch.func.vmap(torch.func.grad(loss), in_dims=(0, None, None))

    def run(epochs):
        parameters = [part.to(device, copy=True) for part in start]
        for _ in range(epochs):
            for inputs, targets in zip(x, y, strict=True):
                torch._foreach_add_(parameters, gradient(parameters, inputs, targets), alpha=-task.lr)
        return parameters[0].cpu().numpy()

    return run


def jax_scan(task, nets=None):
    """One jitted call for the whole run: `scan` over the batches, and with `nets`, `vmap` over them."""
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", task.dtype == torch.float64)
    x, y = (jnp.asarray(part.reshape(-1, task.batch, part.shape[1])) for part in (task.x, task.y))
    if task.batch == 1:
        x, y = x[:, 0], y[:, 0]
    tensors = stacked(nets) if nets else [part.detach() for part in task.start.parameters()]
    start = [jnp.asarray((part.mT if k % 2 == 0 else part).numpy()) for k, part in enumerate(tensors)]

    def loss(parameters, a, targets):
        for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
            a = jax.nn.sigmoid(a @ weight + bias)
        return 0.5 * jnp.sum((a - targets) ** 2) / task.batch

    def sgd(parameters, batch):
        return [w - task.lr * g for w, g in zip(parameters, jax.grad(loss)(parameters, *batch), strict=True)], None

    def adam(state, batch):
        parameters, means, squares, t = state
        gradients, t = jax.grad(loss)(parameters, *batch), t + 1
        means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, gradients)
        squares = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, squares, gradients)
        size, scale = task.lr / (1 - 0.9**t), 1 / (1 - 0.999**t)
        parameters = jax.tree.map(
            lambda w, m, v: w - size * m / (jnp.sqrt(v * scale) + 1e-8), parameters, means, squares
        )
        return (parameters, means, squares, t), None

    def train(parameters, x, y, epochs):
        zeros = jax.tree.map(jnp.zeros_like, parameters)
        step, state = (
            (sgd, parameters) if task.optimizer == "sgd" else (adam, (parameters, zeros, zeros, x.dtype.type(0)))
        )
        state = jax.lax.fori_loop(0, epochs, lambda _, state: jax.lax.scan(step, state, (x, y))[0], state)
        return state if task.optimizer == "sgd" else state[0]

    compiled = jax.jit(jax.vmap(train, (0, None, None, None)) if nets else train)
    return lambda epochs: np.asarray(compiled(start, x, y, epochs)[0]).swapaxes(-1, -2)


def fann(task):
    """FANN clips outputs before it differentiates, and draws its own start, so its weights differ."""
    double = task.dtype == torch.float64
    path = ctypes.util.find_library("doublefann" if double else "floatfann")
    if path is None:
        return None
    library, pointer = ctypes.CDLL(path), ctypes.c_void_p
    library.fann_create_standard_array.restype = library.fann_create_train.restype = pointer

    class Data(ctypes.Structure):
        _fields_ = (
            *(("error", ctypes.c_int), ("log", pointer), ("message", pointer)),
            *(("rows", ctypes.c_uint), ("inputs", ctypes.c_uint), ("outputs", ctypes.c_uint)),
            *(("x", ctypes.POINTER(pointer)), ("y", ctypes.POINTER(pointer))),
        )

    data = pointer(library.fann_create_train(task.rows, task.sizes[0], task.sizes[-1]))
    fields = ctypes.cast(data, ctypes.POINTER(Data)).contents
    for rows, values in ((fields.x, task.x), (fields.y, task.y)):  # each is one block of memory
        ctypes.memmove(rows[0], values.ctypes.data, values.nbytes)
    sigmoid, linear_error, incremental = 3, 0, 0

    def run(epochs):
        sizes = (ctypes.c_uint * len(task.sizes))(*task.sizes)
        net = pointer(library.fann_create_standard_array(len(sizes), sizes))
        library.fann_set_activation_function_hidden(net, sigmoid)
        library.fann_set_activation_function_output(net, sigmoid)
        library.fann_set_train_error_function(net, linear_error)
        library.fann_set_training_algorithm(net, incremental)
        library.fann_set_learning_rate(net, ctypes.c_float(task.lr))
        library.fann_train_on_data(net, data, epochs, 0, ctypes.c_float(-1))
        library.fann_destroy(net)

    return run


def scikit_learn(task):
    """Its output layer is linear, so its weights differ."""
    from sklearn.neural_network import MLPRegressor

    def run(epochs):
        options = {"solver": task.optimizer, "batch_size": task.batch, "learning_rate_init": task.lr / 10}
        options |= {"max_iter": epochs, "n_iter_no_change": epochs, "momentum": 0, "alpha": 0, "shuffle": False}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            MLPRegressor(hidden_layer_sizes=task.sizes[1:-1], activation="logistic", **options).fit(
                task.x, task.y.squeeze()
            )

    return run
