import pytest
import torch

import retroprop as rp
from retroprop import datasets

TOYS = [datasets.circles, datasets.moons, datasets.spirals]


@pytest.mark.parametrize("toy", TOYS)
def test_a_seed_fixes_the_rows_and_no_line_parts_the_classes(toy):
    x, y = toy(100)
    assert (x.shape, y.shape, x.dtype, y.sum()) == ((100, 2), (100, 1), torch.float64, 50)
    assert torch.equal(x, toy(100)[0]) and not torch.equal(x, toy(100, seed=1)[0])
    assert 0 < y[:20].sum() < 20
    assert rp.train(rp.Perceptron(2, seed=0), x, y, epochs=1, engine="matrix").separable is False


def test_without_noise_the_points_lie_on_their_curves():
    x, y = datasets.circles(noise=0)
    torch.testing.assert_close(x.norm(dim=1), 1 - y[:, 0] / 2)
    x, y = datasets.moons(noise=0)
    assert (x - (2 * y - 1) * torch.tensor([0.5, 0.25])).norm(dim=1).tolist() == pytest.approx([1] * 200)
    x, y = datasets.spirals(classes=3, turns=2, noise=0)
    angle = 2 * torch.pi * (2 * (x.norm(dim=1) - 0.15) / 0.85 + y.argmax(1).double() / 3)
    torch.testing.assert_close(x[:, 0], x.norm(dim=1) * angle.cos())
    assert y.sum(0).tolist() == [100] * 3


@pytest.mark.parametrize("option", [{"rows": 1}, {"noise": -1}, {"classes": 1}, {"turns": float("nan")}, {"seed": 0.5}])
def test_a_bad_option_is_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        datasets.spirals(**option)
