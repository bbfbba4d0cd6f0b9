import copy
import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

import retroprop as rp
from retroprop.api import compiled_calls, own_loop
from retroprop.backprop import delta
from retroprop.training.engines.compiled import graphs
from tests.compiler.harness import forget_kernels
from tests.support import gap, mlp, rows

pytestmark = pytest.mark.filterwarnings("error")
X, Y = rows([3, 2], 10)
LABELS = torch.arange(10) % 2
SHARPNESS = 1.0


def squared(a, y):
    return 0.5 * ((a - y) ** 2).sum() / len(a)


def assert_like_torch(net, x=X, y=Y, reference=squared, **options):
    """Both add to whatever `.grad` holds."""
    before = [part.grad if part.grad is None else part.grad.clone() for part in net.parameters()]
    found = rp.backward(net, x, y, **options), [part.grad for part in net.parameters()]
    for part, old in zip(net.parameters(), before, strict=True):
        part.grad = old
    (loss := reference(net(torch.as_tensor(x)), torch.as_tensor(y))).backward()
    torch.testing.assert_close(found, (loss.detach(), [part.grad for part in net.parameters()]))


def assert_compiled(net, x=X, y=Y, reference=squared, **options):
    assert_like_torch(net, x, y, reference, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(own_loop._Backward, "checked", None)
        assert_like_torch(net, x, y, reference, **options)


def stack(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), *middle, nn.Linear(4, 2)).double()


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.unused, self.gains = stack(nn.LayerNorm(4)), nn.Linear(1, 1).double(), [1.5]
        self.register_buffer("offset", torch.ones(2).double())

    def forward(self, x):
        return torch.tanh(SHARPNESS * self.body(x)) * self.gains[0] + self.offset


@pytest.mark.slow
@pytest.mark.parametrize("method", ["delta", "autograd"])
@pytest.mark.parametrize("sizes", [[1, 1], [3, 4, 2], [37, 150, 9, 5]], ids=str)
def test_any_number_of_rows(sizes, method):
    net = mlp(sizes)
    for count in (1, 7, 600, 2):
        assert_compiled(net, *rows(sizes, count), method=method)


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam])
def test_a_whole_loop_equals_torchs(optimizer):
    ours, theirs = stack(nn.ELU()), stack(nn.ELU())
    for net in (ours, theirs):
        stepper = optimizer(net.parameters(), 0.05)
        for k, (x, y) in enumerate(5 * list(zip(X.split(4), Y.split(4), strict=True))):
            stepper.zero_grad(set_to_none=bool(k % 2))
            rp.backward(net, x, y) if net is ours else squared(net(x), y).backward()
            nn.utils.clip_grad_norm_(net.parameters(), 0.5)
            stepper.step()
    assert gap(ours, theirs) < 1e-12 < gap(ours, stack(nn.ELU()))


@pytest.mark.parametrize("loss", ["cross_entropy", nn.CrossEntropyLoss(), functional.cross_entropy])
def test_class_numbers(loss):
    assert_compiled(net := stack(nn.ReLU()), X, LABELS, functional.cross_entropy, loss=loss)
    for stray in (2, -1):
        with pytest.raises(ValueError, match=r"class numbers|out of bounds"):
            rp.backward(net, X, torch.where(LABELS > 0, stray, 0), loss=loss)


def test_rows_of_other_layouts_and_kinds():
    net = mlp([3, 4, 2])
    assert_compiled(net, X.T.contiguous().T, Y.repeat(1, 2)[:, ::2])
    assert_compiled(net, X.float(), Y.round().long())
    assert_like_torch(net, X.numpy(), Y.numpy())
    assert_compiled(mlp([3, 1]), X, Y[:, 0], lambda a, y: squared(a[:, 0], y))
    net.zero_grad()
    with torch.inference_mode():
        rp.backward(net, X, Y)
    assert_like_torch(net)


def test_indices_are_checked_in_every_batch():
    net = nn.Sequential(nn.Embedding(5, 3), nn.Flatten(), nn.Linear(6, 2)).double()
    tokens = torch.arange(20).reshape(10, 2) % 4
    assert_compiled(net, tokens)
    assert_compiled(net, tokens + 1)
    with pytest.raises(ValueError, match="index out of range"):
        rp.backward(net, tokens + 2, Y)


def transposed_in_memory(net):
    net[0].weight.data = net[0].weight.data.T.contiguous().T
    net.zero_grad()


CHANGES = {
    "weights": lambda net: net[0].weight.data.mul_(2),
    "memory": lambda net: setattr(net[0].weight, "data", net[0].weight.data + 1),
    "strides": transposed_in_memory,
    "parameter": lambda net: setattr(net[0], "bias", nn.Parameter(torch.ones(4).double())),
    "no bias": lambda net: setattr(net[0], "bias", None),
    "frozen": lambda net: net[0].requires_grad_(False),
    "constant": lambda net: setattr(net[1], "negative_slope", 0.5),
    "activation": lambda net: net.__setitem__(1, nn.Tanh()),
    "deeper": lambda net: net.append(nn.Sigmoid()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_counts(change):
    assert_compiled(net := stack(nn.LeakyReLU()))
    CHANGES[change](net)
    assert_compiled(net)


def test_a_change_of_dtype_counts():
    assert_compiled(net := stack(nn.Tanh()))
    assert_compiled(net.float(), X.float(), Y.float())


def test_a_change_to_what_a_users_code_reads_counts(monkeypatch):
    assert_compiled(net := Gated())
    assert net.unused.weight.grad is None
    net.offset += 1
    assert_compiled(net)
    net.gains[0] = 0.7
    assert_compiled(net)
    monkeypatch.setitem(globals(), "SHARPNESS", 3.0)
    assert_compiled(net)

    def penalised(a, y):
        return squared(a, y) + decay * net.body[0].weight.square().sum()

    for decay in (0.1, 0.3):  # noqa: B007
        assert_compiled(net, reference=penalised, loss=penalised)


@pytest.mark.parametrize(
    "change",
    [
        lambda net: net[1].register_forward_hook(lambda _, given, a: 2 * a),
        lambda net: prune.l1_unstructured(net[0], "weight", 0.5),
    ],
)
def test_a_new_hook_sends_it_to_eager_torch(change):
    assert_compiled(net := stack(nn.Tanh()))
    change(net)
    with pytest.warns(RuntimeWarning, match="eager torch"):
        assert_like_torch(net)


def test_a_captured_tensor_may_change_in_place():
    scale = torch.ones(()).double()
    net = mlp([3, 4, 2], activation=rp.Activation(lambda s: scale * s.sin(), lambda s, a: scale * s.cos()))
    with pytest.warns(RuntimeWarning, match="uses a Tensor"):
        assert_like_torch(net)
    scale.data.fill_(2)
    assert_like_torch(net)


def test_code_that_keeps_changing_is_not_traced_for_ever(monkeypatch):
    monkeypatch.setattr(compiled_calls, "_FREE_TRACES", 2)
    net = Gated()
    with pytest.warns(RuntimeWarning, match="keeps changing"):
        for net.gains[0] in np.linspace(3, 4, 4).tolist():
            assert_like_torch(net)


def test_batch_norm_moves_its_statistics_once_a_call():
    ours, theirs = stack(nn.BatchNorm1d(4)), stack(nn.BatchNorm1d(4))
    with pytest.warns(RuntimeWarning, match="eager torch"):
        for _ in range(2):
            rp.backward(ours, X, Y)
            squared(theirs(X), Y).backward()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    torch.testing.assert_close(ours[0].weight.grad, theirs[0].weight.grad)


def test_dropout_draws_new_masks_from_torchs_seed():
    def losses(net):
        return [rp.backward(net, X, Y).item() for _ in range(3)]

    first = losses(net := stack(nn.Dropout()))
    assert len(set(first)) == 3 and first == losses(stack(nn.Dropout()))
    torch.manual_seed(1)
    assert not set(first) & set(losses(copy.deepcopy(net)))
    assert_compiled(net.eval())


def test_two_nets_draw_their_own_masks():
    torch.manual_seed(0)
    nets = [nn.Sequential(nn.Linear(3, 40), nn.Dropout(), nn.Linear(40, 2)).double() for _ in range(2)]
    for net in nets:
        rp.backward(net, X[:1], Y[:1])
    assert not torch.equal(*(net[0].bias.grad == 0 for net in nets))


def test_a_large_net_runs_eagerly_without_a_warning():
    assert_like_torch(mlp([3, 2000, 1000, 2]))


@pytest.mark.parametrize(
    ("x", "y", "cause"),
    [
        (X.index_fill(1, torch.tensor(1), torch.inf), Y, "x holds infinity"),
        (X, Y * torch.nan, "y holds NaN"),
        (X, Y + 1, "sigmoid output reaches"),
        (X, Y[:9], "shapes must match"),
        (X[:, :2], Y, "3 inputs"),
        (X.clone().requires_grad_(), Y, "detach x and y"),
    ],
)
def test_a_bad_batch_after_good_ones_changes_nothing(x, y, cause):
    assert_compiled(net := mlp([3, 4, 2]))
    net.zero_grad()
    with pytest.raises(ValueError, match=cause):
        rp.backward(net, x, y)
    assert all(part.grad is None for part in net.parameters())


def test_hinge_refuses_a_stray_target_in_a_later_batch():
    rp.backward(net := stack(), X, 2 * Y.round() - 1, loss="hinge")
    with pytest.raises(ValueError, match="coded as -1 and 1"):
        rp.backward(net, X, Y.round(), loss="hinge")


def test_it_works_with_torchs_graphs_and_hooks():
    net, seen = Gated(), []
    penalty = net.body[0].weight.square().sum()
    net.body[0].bias.register_post_accumulate_grad_hook(lambda part: seen.append(part.grad.clone()))
    rp.backward(net, X, Y)
    penalty.backward()
    assert len(seen) == 1 and torch.equal(seen[0], net.body[0].bias.grad)


def test_a_faulty_kernel_is_caught_even_at_zero_weights(monkeypatch, tmp_path):
    forget_kernels(monkeypatch, tmp_path)
    monkeypatch.setattr(graphs, "_plans", type(graphs._plans)())
    trace, backward = graphs.trace, delta.backward

    def with_a_slip(*given):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(delta, "backward", lambda *own: [1.01 * backward(*own)[0], backward(*own)[1]])
            return trace(*given)

    monkeypatch.setattr(graphs, "trace", with_a_slip)
    with pytest.warns(RuntimeWarning, match="differs from eager torch"):
        assert_like_torch(mlp([3, 4, 2], init="zeros"))


@pytest.mark.parametrize("build", [Gated, lambda: mlp([3, 2]), lambda: nn.Linear(3, 2)])
def test_the_net_is_not_kept_alive(build):
    rp.backward(net := build(), X, Y)
    held = weakref.ref(net)
    del net
    gc.collect()
    assert held() is None
