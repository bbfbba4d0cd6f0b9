import pytest
import torch
from scipy.stats import kstest
from torch import nn

import retroprop as rp
from tests.support import QUICK_ENGINES, flat, gap, mlp, on, plain_loop, rows


def fill(weight):
    weight.normal_()


def test_he_draws_as_torchs_kaiming_normal_does():
    for layer in rp.MLP([200, 50, 300], init="he", seed=0).layers:
        theirs = nn.init.kaiming_normal_(torch.empty_like(layer.weight), generator=torch.Generator().manual_seed(0))
        assert kstest(layer.weight.detach().flatten(), theirs.flatten()).pvalue > 0.01
        assert not layer.bias.any()


@pytest.mark.parametrize("init", [nn.init.normal_, lambda w: torch.randn_like(w).numpy(), fill])
def test_a_users_function_draws_from_the_seed_and_leaves_torchs_generator(init):
    before, net = torch.get_rng_state(), mlp([3, 4, 2], 7, init=init, init_scale=0.5)
    assert torch.equal(torch.get_rng_state(), before)
    generator = torch.Generator().manual_seed(7)
    for layer in net.layers:
        assert torch.equal(layer.weight, 0.5 * torch.empty_like(layer.weight).normal_(generator=generator))
        assert not layer.bias.any()


def test_blocks_on_several_threads_start_each_member_from_its_own_seed():
    options = {"init": nn.init.normal_, "dtype": torch.float64}
    result = rp.sweep([3, 200, 2], *rows([3, 2], 4), seeds=range(64), epochs=0, n_jobs=2, **options)
    assert all(torch.equal(flat(result.net(k)), flat(rp.MLP([3, 200, 2], seed=k, **options))) for k in range(64))


@pytest.mark.parametrize(
    ("init", "cause"),
    [
        (lambda w: None, "must fill"),
        (lambda w: w * 2, "must fill"),
        (lambda w: torch.zeros(3), r"shape \(4, 3\), but returned \(3,\)"),
        (lambda inputs, outputs: 0, "unknown init"),
        (0.5, "unknown init"),
    ],
)
def test_bad_functions(init, cause):
    with pytest.raises(ValueError, match=cause):
        rp.MLP([3, 4], init=init)


@pytest.mark.parametrize("engine", QUICK_ENGINES)
@pytest.mark.parametrize("alpha", [1.0, 0.3])
def test_torchs_elu_keeps_its_alpha(engine, alpha):
    first, last = mlp([3, 5, 2], init="he").layers
    net, (x, y) = nn.Sequential(first, nn.ELU(alpha), last), rows([3, 2], 10)
    expected, _ = plain_loop(mlp([3, 5, 2], init="he"), x, y, 3, modules=[nn.ELU(alpha), nn.Identity()], lr=0.1)
    assert gap(rp.train(net, x, y, epochs=3, shuffle=False, **on(engine)).net, expected) < 1e-12
