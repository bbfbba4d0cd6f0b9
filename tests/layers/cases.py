"""One small module for each layer and operation, and plain torch as their reference."""

import copy
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

ROWS = 5


class Around(nn.Module):
    """function(h, *parts), where h depends on two parameters. So an error must pass back through the function."""

    def __init__(self, shape, function, *parts):
        super().__init__()
        self.gain, self.shift = nn.Parameter(torch.rand(shape) + 0.5), nn.Parameter(0.3 * torch.randn(shape))
        self.shape, self.function, self.parts = shape, function, nn.ParameterList()
        for part in parts:
            self.parts.append(torch.randn(part) if isinstance(part, tuple) else part())

    def forward(self, x):
        return self.function(x * self.gain + self.shift, *self.parts).reshape(len(x), -1)


class Tokens(nn.Module):
    shape = (4,)

    def __init__(self, tied=False, **options):
        super().__init__()
        self.table, self.last = nn.Embedding(6, 3, **options), nn.Linear(3, 6)
        if tied:
            self.last.weight = self.table.weight

    def forward(self, x):
        return self.last(self.table(x).tanh()).flatten(1)


def glue(function, *parts, shape=(3, 4)):
    return partial(Around, shape, function, *parts)


def layer(shape, kind, *sizes, **options):
    return glue(lambda h, part: part(h), partial(kind, *sizes, **options), shape=shape)


def recurrent(kind, steps_first=False, **options):
    def function(h, part):
        outputs, ends = part(h.transpose(0, 1) if steps_first else h)
        found = [outputs if steps_first else outputs.transpose(0, 1), *(ends if kind is nn.LSTM else [ends])]
        return torch.cat([own.transpose(0, 1).flatten(1) for own in found], 1)

    return glue(function, partial(kind, 2, 3, batch_first=not steps_first, **options), shape=(3, 2))


def attention(call=lambda h, part: part(h, h, h)[0], **options):
    return glue(call, partial(nn.MultiheadAttention, 4, 2, batch_first=True, **options))


def pruned(kind, *sizes):
    return prune.l1_unstructured(kind(*sizes), "weight", 0.4)


def in_place(h):
    squashed = h.tanh() * 2
    squashed += h
    return squashed.mul_(0.5).relu_()


def filled(h):
    states = h.new_zeros(h.shape)
    for step in range(3):
        states[:, step] = h[:, step].tanh() * (step + 1)
    states[..., 1::2] = h[:, :1, :2].sin()
    states[:, -1, 0] = 0.5
    return states


def without_error(h):
    with torch.no_grad():
        scale = h.abs()
    return h * scale


def later():
    return torch.ones(3, 3, dtype=torch.bool).triu(1)


def padding(h):
    return (torch.arange(3) == 2).expand(len(h), 3)


ENCODER = {"dropout": 0, "batch_first": True}
ACTIVATIONS = "Sigmoid Tanh ReLU SiLU GELU ELU SELU CELU Softplus LeakyReLU Hardtanh ReLU6 LogSigmoid Softsign Mish"
ACTIVATIONS += " Tanhshrink PReLU GLU Hardswish"
LAYERS = {
    **{name: layer((4,), getattr(nn, name)) for name in ACTIVATIONS.split()},
    "GELU by tanh": layer((4,), nn.GELU, "tanh"),
    "sharp softplus": layer((4,), nn.Softplus, 3, 2),
    "ReLU in place": layer((4,), nn.ReLU, inplace=True),
    "ELU in place": layer((4,), nn.ELU, 0.7, inplace=True),
    "SiLU in place": layer((4,), nn.SiLU, inplace=True),
    "dense": layer((4,), nn.Linear, 4, 3),
    "dense on sequences": layer((3, 4), nn.Linear, 4, 2, bias=False),
    "pruned dense": layer((4,), pruned, nn.Linear, 4, 3),
    "pruned convolution": layer((2, 5), pruned, nn.Conv1d, 2, 3, 2),
    "tied dense": glue(lambda h, part: part(h).tanh() @ part.weight, partial(nn.Linear, 4, 2)),
    "dense used twice": glue(lambda h, part: h + part(part(h).tanh()), partial(nn.Linear, 4, 4)),
    "softmax": layer((3, 4), nn.Softmax, -1),
    "softmax in the middle": layer((3, 4), nn.Softmax, 1),
    "log softmax": layer((3, 4), nn.LogSoftmax, 1),
    "layer norm": layer((3, 4), nn.LayerNorm, 4),
    "layer norm of two dimensions": layer((3, 4), nn.LayerNorm, (3, 4), elementwise_affine=False),
    "group norm": layer((4, 3), nn.GroupNorm, 2, 4),
    "RMS norm": layer((3, 4), nn.RMSNorm, 4),
    "batch norm": layer((3, 4), nn.BatchNorm1d, 3),
    "batch norm without buffers": layer((4,), nn.BatchNorm1d, 4, track_running_stats=False),
    "batch norm in eval mode": layer((3, 4), lambda: nn.BatchNorm1d(3).eval()),
    "embedding": Tokens,
    "embedding with padding": partial(Tokens, padding_idx=2),
    "tied embedding": partial(Tokens, tied=True),
    "conv1d": layer((2, 7), nn.Conv1d, 2, 3, 3),
    "conv1d with stride and padding": layer((2, 8), nn.Conv1d, 2, 3, 3, stride=2, padding=2),
    "conv1d with dilation": layer((2, 8), nn.Conv1d, 2, 2, 3, dilation=2, padding="same"),
    "conv1d around a circle": layer((2, 6), nn.Conv1d, 2, 2, 3, padding=1, padding_mode="circular"),
    "conv1d with a mirror": layer((2, 6), nn.Conv1d, 2, 2, 3, padding=2, padding_mode="reflect"),
    "conv2d with repeated edges": layer((2, 3, 3), nn.Conv2d, 2, 2, 3, padding=(0, 2), padding_mode="replicate"),
    "conv2d": layer((2, 5, 4), nn.Conv2d, 2, 3, 3, bias=False),
    "conv2d with stride and padding": layer((2, 6, 5), nn.Conv2d, 2, 3, (3, 2), stride=(2, 3), padding=(1, 2)),
    "conv2d in groups": layer((4, 4, 4), nn.Conv2d, 4, 6, 2, groups=2, padding="valid"),
    "max pool 1d": layer((2, 7), nn.MaxPool1d, 3, 2, 1),
    "max pool 2d": layer((2, 5, 4), nn.MaxPool2d, 2),
    "max pool that overlaps": layer((2, 6, 5), nn.MaxPool2d, 3, 2, 1, ceil_mode=True),
    "max pool of a large window": layer((2, 6, 5), nn.MaxPool2d, 5, 1),
    "max pool with ties": glue(lambda h: F.max_pool2d(h.clamp(max=0.2), 2), shape=(2, 4, 4)),
    "average pool 1d": layer((2, 7), nn.AvgPool1d, 3, 2, 1),
    "average pool 2d": layer((2, 5, 4), nn.AvgPool2d, 2),
    "average pool at the edges": layer((2, 6, 5), nn.AvgPool2d, 3, 2, 1, ceil_mode=True, count_include_pad=False),
    "adaptive average pool": layer((2, 4, 6), nn.AdaptiveAvgPool2d, (1, 3)),
    "adaptive max pool": layer((2, 6), nn.AdaptiveMaxPool1d, 2),
    **{kind.__name__: recurrent(kind) for kind in (nn.RNN, nn.GRU, nn.LSTM)},
    **{
        f"deep two-way {kind.__name__}": recurrent(kind, num_layers=2, bidirectional=True)
        for kind in (nn.RNN, nn.GRU, nn.LSTM)
    },
    "RNN of ReLUs": recurrent(nn.RNN, steps_first=True, nonlinearity="relu", bias=False),
    "LSTM with a projection": recurrent(nn.LSTM, proj_size=2),
    "GRU from a learned start": glue(
        lambda h, part, start: part(h, start.expand(1, len(h), 2))[0], partial(nn.GRU, 4, 2, batch_first=True), (2,)
    ),
    "RNN cell": glue(lambda h, cell: cell(h[:, 1], cell(h[:, 0])), partial(nn.RNNCell, 4, 2)),
    "GRU cell": glue(lambda h, cell: cell(h[:, 1], cell(h[:, 0])), partial(nn.GRUCell, 4, 2)),
    "LSTM cell": glue(lambda h, cell: cell(h[:, 1], cell(h[:, 0]))[0], partial(nn.LSTMCell, 4, 2)),
    "attention": attention(),
    "attention's shares": attention(lambda h, part: part(h, h, h, attn_mask=later())[1], bias=False),
    "attention with padding": attention(lambda h, part: part(h, h, h, padding(h), need_weights=False)[0]),
    "attention to other sizes": attention(lambda h, part: part(h, h[..., :2], h[..., 1:])[0], kdim=2, vdim=3),
    "causal attention": glue(lambda h: F.scaled_dot_product_attention(h, h.sin(), h.cos(), is_causal=True)),
    "masked attention": glue(lambda h: F.scaled_dot_product_attention(h, h.sin(), h.cos(), later(), scale=0.3)),
    "encoder layer": layer((3, 4), nn.TransformerEncoderLayer, 4, 2, 6, **ENCODER),
    "encoder layer, norm first": glue(
        lambda h, part: part(h, later(), is_causal=True),
        partial(nn.TransformerEncoderLayer, 4, 2, 6, activation="gelu", norm_first=True, **ENCODER),
    ),
    "decoder layer": glue(lambda h, part: part(h, h.sin()), partial(nn.TransformerDecoderLayer, 4, 2, 6, **ENCODER)),
}

_UNARY = "neg exp expm1 sin cos sinh cosh erf abs square"
_OF_POSITIVE = "log log1p sqrt rsqrt reciprocal"
GLUE = {
    **{name: glue(getattr(torch, name)) for name in _UNARY.split()},
    **{name: glue(lambda h, name=name: getattr(torch, name)(h * h + 0.5)) for name in _OF_POSITIVE.split()},
    "sums": glue(lambda h, u, v: torch.add(u, h, alpha=2) - v + torch.sub(v, h.sin(), alpha=3), (4,), (3, 1)),
    "from a number": glue(lambda h, u: (1 - h) * torch.rsub(h, u, alpha=2), (4,)),
    "products": glue(lambda h, u, v: h * u * v / (2 + h.sin()), (), (1, 3, 1)),
    "powers": glue(lambda h, n: h**3 + 2**h + (h * h + 1) ** n, (4,)),
    "choices": glue(lambda h, u: torch.where(h > 0, h.sin(), u * h).masked_fill(h > 1, 0.5), (4,)),
    "clamps": glue(lambda h: h.clamp(-0.5, 0.5) + h.clamp_min(0.1) * h.clamp_max(0.7)),
    "larger and smaller": glue(lambda h, u: torch.maximum(h, u) * torch.minimum(u, h.sin()), (4,)),
    "larger by max": glue(lambda h, u: torch.max(h, u) * torch.min(u, h.sin()), (4,)),
    "steps": glue(lambda h: h * (h.sign() + h.floor() + h.round() + (h > 0) + torch.ones_like(h))),
    "detached": glue(lambda h: h * h.detach()),
    "without an error": glue(without_error),
    "in place": glue(in_place),
    "matrix products": glue(lambda h, w: (h @ w) @ (h @ w).mT, (4, 2)),
    "vector products": glue(lambda h, v: (h[:, 0] @ v) * (v @ v.sin()), (4,)),
    "addmm": glue(lambda h, u, w: torch.addmm(u, h, w, beta=0.5, alpha=2), (2,), (4, 2), shape=(4,)),
    "baddbmm": glue(lambda h, u: torch.baddbmm(u, h, h.sin().mT, beta=0.5, alpha=2), (3,)),
    "einsum": glue(lambda h, w: torch.einsum("bij,jk,bik->bk", h, w, h), (4, 4)),
    "reshapes": glue(lambda h: h.mT.reshape(-1, 2, 6).unsqueeze(1).flatten(2).squeeze(1).view(-1, 12)),
    "transposes": glue(lambda h, w: h.permute(1, 2, 0).sin().movedim(-1, 0) @ w.t(), (2, 4)),
    "slices": glue(lambda h: h[:, 1:, ::2] * h[:, :-1, -1, None] + h[:, 0, 1:3].unsqueeze(1) + h[...][:, :2, 2:99]),
    "whole": glue(lambda h: torch.ops.aten.alias(h).clone().to(h.dtype, copy=True)),
    "joins": glue(lambda h: torch.cat([h, torch.ones_like(h), torch.stack([h[:, 0], h[:, 2].sin()], 1)], -2)),
    "join onto nothing": glue(lambda h: torch.cat([h.new_zeros(0), h, h.sin()], 1)),
    "splits": glue(lambda h: h.chunk(2, -1)[1] * h.split([1, 3], 2)[0] + h.unsafe_split(2, 2)[0]),
    "unbind": glue(lambda h: h.unbind(1)[0] * h.unbind(1)[2]),
    "repeats": glue(lambda h: h.repeat(1, 2, 1) * h[:, :1].expand(-1, 6, -1)),
    "flips": glue(lambda h: h.flip(1, 2) * h.roll(1, 2)),
    "triangles": glue(lambda h: h.tril() + h.sin().triu(1)),
    "pads": glue(lambda h: F.pad(h, (1, -1, 0, 2), value=0.5)),
    "windows": glue(lambda h: h.unfold(2, 2, 1)),
    "lists of places": glue(lambda h: h[:, [0, 2, 2]] * h.index_select(1, torch.tensor([1, 1, 0]))),
    "rows of a table": glue(lambda h: h * h[0, 0][(h.argmax(2) - h.argmin(2))][..., None]),
    "gather": glue(lambda h: h.gather(2, h.argmax(2, keepdim=True))),
    "filling a tensor": glue(filled),
    "sum and mean": glue(lambda h: h.sum(1) * h.mean((1, 2))[:, None] + h.mean(-1, keepdim=True).sum(1)),
    "least of all": glue(lambda h: h * h.min()),
    "over all rows": glue(lambda h: (h - h.mean(0)) * h.sum() / h.max() + h.min() * h.mean()),
    "extremes": glue(lambda h: h.amax(1) * h.amin((1, 2))[:, None] + h.max(1).values * h.min(dim=1)[0]),
    "extremes with ties": glue(lambda h: h.clamp(max=0.1).amax(1) + h.relu().min(1).values),
    "spreads": glue(lambda h: h.var(1) + h.std(1, correction=0)),
    "norms": glue(lambda h: h.norm(dim=1) + h.norm(1, 1) + h.norm(torch.inf, 1) + F.normalize(h, dim=1)[:, 0]),
    "logsumexp": glue(lambda h: h.logsumexp(1)),
    "terms of a loss": glue(lambda h: F.binary_cross_entropy(h.sigmoid(), torch.ones_like(h) / 3, reduction="none")),
    "cumsum": glue(lambda h: h.cumsum(2)),
}
CASES = LAYERS | GLUE


def built(build, rows=ROWS, dtype=torch.float64, seed=0):
    """A module, and rows for it."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        net = build().to(dtype)
        size = (rows, *net.shape)
        x = torch.randint(6, size) if isinstance(net, Tokens) else torch.randn(size, dtype=dtype)
        return net, x, torch.randn(twin(net)(x).shape, dtype=dtype)


def twin(net):
    """`deepcopy` alone refuses a pruned layer's weight."""
    loose = (value for part in net.modules() for value in vars(part).values() if isinstance(value, torch.Tensor))
    return copy.deepcopy(net, {id(tensor): tensor.detach().clone() for tensor in loose if not tensor.is_leaf})


def squared(a, y):
    return 0.5 * ((a - y) ** 2).sum() / len(a)


def plain_gradients(net, x, y, loss=squared):
    net = twin(net)
    named = {name: part for name, part in net.named_parameters() if part.requires_grad}
    found = torch.autograd.grad(loss(net(x), y), list(named.values()), materialize_grads=True)
    return dict(zip(named, found, strict=True))


def assert_same(found, expected, tolerance=1e-10):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def plain_loop(net, x, y, epochs, batch=1, loss=squared, optimizer=torch.optim.SGD, lr=0.05, **options):
    """Trains a copy. Returns it, and each epoch's mean loss of a row."""
    net, losses = twin(net), []
    step = optimizer(net.parameters(), lr=lr, **options)
    for _ in range(epochs):
        losses.append(0)
        for inputs, targets in zip(x.split(batch), y.split(batch), strict=True):
            step.zero_grad()
            (value := loss(net(inputs), targets)).backward()
            step.step()
            losses[-1] += value.item() * len(inputs) / len(x)
    return net, losses
