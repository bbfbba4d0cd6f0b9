"""Small modules, each in torch and in JAX. The JAX twin takes the module's parameters by name."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional


class Case(NamedTuple):
    name: str
    build: Callable[[], nn.Module]
    twin: Callable  # (jax, parameters, x) → outputs
    row_shape: tuple[int, ...]
    tokens: int = 0  # if above 0, the inputs are whole numbers below it


def linear(p, name, x):
    return x @ p[f"{name}.weight"].T + p[f"{name}.bias"]


def layer_norm(jax, p, name, x):
    x = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
    return x * p[f"{name}.weight"] + p[f"{name}.bias"]


def convolve(jax, p, name, x, padding=0):
    sums = jax.lax.conv_general_dilated(x, p[f"{name}.weight"], (1, 1), [(padding, padding)] * 2)
    return sums + p[f"{name}.bias"][:, None, None]


def pool(jax, x):
    return jax.lax.reduce_window(x, -math.inf, jax.lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")


def autoencoder(inputs, code):
    class TiedAutoencoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.encode, self.bias = nn.Linear(inputs, code), nn.Parameter(torch.zeros(inputs))

        def forward(self, x):
            return torch.tanh(self.encode(x)) @ self.encode.weight + self.bias

    def twin(jax, p, x):
        return jax.numpy.tanh(linear(p, "encode", x)) @ p["encode.weight"] + p["bias"]

    return Case(f"tied autoencoder {inputs}-{code}", TiedAutoencoder, twin, (inputs,))


def residual(inputs, width):
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm = nn.Linear(inputs, width), nn.LayerNorm(width)
            self.up, self.down, self.last = nn.Linear(width, width), nn.Linear(width, width), nn.Linear(width, 2)

        def forward(self, x):
            h = self.first(x)
            return self.last(h + self.down(self.up(self.norm(h)).relu()))

    def twin(jax, p, x):
        h = linear(p, "first", x)
        return linear(p, "last", h + linear(p, "down", jax.nn.relu(linear(p, "up", layer_norm(jax, p, "norm", h)))))

    return Case(f"residual block with layer norm, {inputs}-{width}", Residual, twin, (inputs,))


def recurrent(kind, inputs, units, steps):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.last = kind(inputs, units, batch_first=True), nn.Linear(units, 1)

        def forward(self, x):
            return self.last(self.cell(x)[0][:, -1])

    def twin(jax, p, x):
        jnp = jax.numpy
        sums, h = x @ p["cell.weight_ih_l0"].T + p["cell.bias_ih_l0"], jnp.zeros((len(x), units), x.dtype)
        for step in range(steps):
            own = h @ p["cell.weight_hh_l0"].T + p["cell.bias_hh_l0"]
            if kind is nn.RNN:
                h = jnp.tanh(sums[:, step] + own)
                continue
            r, z = jnp.split(jax.nn.sigmoid(sums[:, step, : 2 * units] + own[:, : 2 * units]), 2, -1)
            new = jnp.tanh(sums[:, step, 2 * units :] + r * own[:, 2 * units :])
            h = new + z * (h - new)
        return linear(p, "last", h)

    return Case(
        f"{'Elman net' if kind is nn.RNN else 'GRU'}, {units} units, {steps} steps", Recurrent, twin, (steps, inputs)
    )


def convolution(side, filters):
    def build():
        layers = [nn.Conv2d(1, filters, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
        return nn.Sequential(*layers, nn.Linear(filters * ((side - 2) // 2) ** 2, 10))

    def twin(jax, p, x):
        return linear(p, "4", pool(jax, jax.nn.relu(convolve(jax, p, "0", x))).reshape(len(x), -1))

    return Case(f"convolution, {side}×{side}, {filters} filters", build, twin, (1, side, side))


def transformer(tokens, length, size):
    class Transformer(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.last = nn.Embedding(tokens, size), nn.Linear(size, 2)
            self.layer = nn.TransformerEncoderLayer(size, 2, 2 * size, dropout=0, batch_first=True)

        def forward(self, x):
            return self.last(self.layer(self.embed(x)).mean(1))

    def twin(jax, p, x):
        jnp, h = jax.numpy, p["embed.weight"][x]
        projected = h @ p["layer.self_attn.in_proj_weight"].T + p["layer.self_attn.in_proj_bias"]
        q, k, v = (part.reshape(len(x), length, 2, -1) for part in jnp.split(projected, 3, -1))
        shares = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(size // 2))
        attended = linear(p, "layer.self_attn.out_proj", jnp.einsum("bhqk,bkhd->bqhd", shares, v).reshape(h.shape))
        h = layer_norm(jax, p, "layer.norm1", h + attended)
        h = h + linear(p, "layer.linear2", jax.nn.relu(linear(p, "layer.linear1", h)))
        return linear(p, "last", layer_norm(jax, p, "layer.norm2", h).mean(1))

    return Case(f"transformer, {length} tokens of {size}", Transformer, twin, (length,), tokens)


class LeNet5(nn.Module):
    def __init__(self):
        super().__init__()
        self.c1, self.c3 = nn.Conv2d(1, 6, 5, padding=2), nn.Conv2d(6, 16, 5)
        self.c5, self.f6, self.last = nn.Linear(400, 120), nn.Linear(120, 84), nn.Linear(84, 10)

    def forward(self, x):
        x = functional.max_pool2d(self.c1(x).relu(), 2)
        x = functional.max_pool2d(self.c3(x).relu(), 2)
        return self.last(self.f6(self.c5(x.flatten(1)).relu()).relu())


def lenet_twin(jax, p, x):
    x = pool(jax, jax.nn.relu(convolve(jax, p, "c1", x, 2)))
    x = pool(jax, jax.nn.relu(convolve(jax, p, "c3", x))).reshape(len(x), -1)
    return linear(p, "last", jax.nn.relu(linear(p, "f6", jax.nn.relu(linear(p, "c5", x)))))


LENET = Case("LeNet-5", LeNet5, lenet_twin, (1, 28, 28))
NAMED = [
    *(autoencoder(20, 5), residual(8, 16), recurrent(nn.RNN, 2, 8, 8), recurrent(nn.GRU, 2, 8, 8)),
    *(convolution(8, 4), transformer(10, 6, 8)),
]


def drawn(draw):
    """One of each kind, of up to about 5,000 weights."""

    def size(least, most):
        return int(draw.integers(least, most + 1))

    return [
        *(autoencoder(size(10, 100), size(3, 40)), residual(size(2, 20), size(6, 44))),
        *(
            recurrent(nn.RNN, size(1, 8), size(4, 48), size(4, 16)),
            recurrent(nn.GRU, size(1, 8), size(4, 32), size(4, 12)),
        ),
        *(convolution(size(6, 14), size(2, 10)), transformer(size(5, 30), size(4, 12), 2 * size(3, 10))),
    ]
