from functools import partial

import numpy as np
import pytest
import torch
from torch import optim

import retroprop as rp
from retroprop.formulas.updates import Settings
from retroprop.networks.architecture import Architecture
from retroprop.training.config import Config
from tests.support import QUICK_ENGINES, gap, mlp, on, plain_loop, rows

RULES = [
    ("sgd", optim.SGD, {"weight_decay": 0.1}),
    ("sgd", optim.SGD, {"momentum": 0.9, "weight_decay": 0.01}),
    ("nesterov", partial(optim.SGD, nesterov=True), {"momentum": 0.8, "weight_decay": 0.01}),
    ("adam", optim.Adam, {"weight_decay": 0.01}),
    ("adamw", optim.AdamW, {"weight_decay": 0.1}),
    (rp.adam((0.5, 0.9), 1e-4), partial(optim.Adam, betas=(0.5, 0.9), eps=1e-4), {}),
    (rp.adam((0, 0.9)), partial(optim.Adam, betas=(0.0, 0.9)), {}),
    (rp.adam((0, 0), 1e-3), partial(optim.Adam, betas=(0.0, 0.0), eps=1e-3), {}),
    ("rmsprop", optim.RMSprop, {}),
    (rp.rmsprop(0.9, 1e-4), partial(optim.RMSprop, alpha=0.9, eps=1e-4), {"momentum": 0.5, "weight_decay": 0.01}),
    ("rprop", optim.Rprop, {}),
]


@pytest.mark.parametrize(("name", "reference", "options"), RULES)
def test_on_one_sequence_of_gradients(name, reference, options):
    rule = Config.of(Architecture.of([1, 1]), {"optimizer": name, **options}).rule
    gradients = rows([20, 1], 500)[0]
    theirs = torch.nn.Parameter(gradients[-1].clone())
    optimizer, state = (
        reference([theirs], lr=0.01, **options),
        [theirs.detach().clone(), *torch.zeros(rule.memory, 20).double()],
    )
    for t, gradient in enumerate(gradients, 1):
        theirs.grad = gradient.clone()
        optimizer.step()
        values = (0.01, options.get("momentum", 0), options.get("weight_decay", 0), t)
        state = rule.apply(state[0], gradient, Settings(*torch.tensor(values, dtype=torch.float64)), *state[1:])
    torch.testing.assert_close(state[0], theirs.detach(), rtol=0, atol=1e-12)


@pytest.mark.parametrize("engine", QUICK_ENGINES)
@pytest.mark.parametrize(("name", "reference", "options"), RULES)
def test_over_50_real_updates(engine, name, reference, options):
    net, (x, y) = mlp([3, 5, 2]), rows([3, 2], 10)
    expected, _ = plain_loop(net, x, y, 10, 2, reference, lr=0.01, **options)
    rp.train(net, x, y, epochs=10, batch_size=2, shuffle=False, optimizer=name, lr=0.01, **options, **on(engine))
    assert gap(net, expected) < 1e-10


@pytest.mark.parametrize(
    ("schedule", "reference"),
    [
        (rp.Schedule("cosine", 9), partial(optim.lr_scheduler.CosineAnnealingLR, T_max=9)),
        (
            rp.Schedule("linear", 6, 0.1),
            partial(optim.lr_scheduler.LinearLR, start_factor=1, end_factor=0.1, total_iters=6),
        ),
        (rp.Schedule("exponential", 1, 0.9), partial(optim.lr_scheduler.ExponentialLR, gamma=0.9)),
        (rp.Schedule("step", 3, 0.5), partial(optim.lr_scheduler.StepLR, step_size=3, gamma=0.5)),
    ],
)
def test_schedules_match_torchs(schedule, reference):
    optimizer = optim.SGD([torch.zeros(1)], 1.0)
    scheduler = reference(optimizer)
    for factor in schedule(np.arange(9)):
        assert factor == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize("engine", QUICK_ENGINES)
@pytest.mark.parametrize("schedule", ["linear", lambda epoch: 1 - epoch / 4])
def test_a_schedule_scales_each_epochs_rate(engine, schedule):
    net, by_hand, (x, y) = mlp([2, 4, 4, 1]), mlp([2, 4, 4, 1]), rp.datasets.xor()
    rp.train(net, x, y, lr=2, epochs=4, schedule=schedule, shuffle=False, **on(engine))
    for rate in (2, 1.5, 1, 0.5):
        rp.train(by_hand, x, y, lr=rate, epochs=1, shuffle=False, engine="matrix")
    assert gap(net, by_hand) < 1e-12
