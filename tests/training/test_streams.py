"""Sources, loaders, datasets and a table for each member."""

import copy
import itertools

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

import retroprop as rp
from retroprop.layers.draws import SOURCE, Drawing, Draws

GENERATOR = torch.Generator().manual_seed(0)
TEACHER = torch.randn(5, 2, generator=GENERATOR, dtype=torch.float64)
X = torch.randn(23, 5, generator=GENERATOR, dtype=torch.float64)
Y = (X @ TEACHER).tanh()


def mlp(seed=0, **options):
    return rp.MLP([5, 3, 2], activation="tanh", seed=seed, dtype=torch.float64, **options)


def gaussian(rows):
    x = torch.randn(rows, 5, dtype=torch.float64)
    return x, (x @ TEACHER).tanh()


def drifting(rows, update):
    x = torch.rand(rows, 5, dtype=torch.float64) * (torch.rand(rows, 5) < 0.5)
    return x, torch.where(update < 10, 1, -1) * x[:, :2] + 0.1 * torch.randn_like(x[:, :2])


def drawn(function, seed, update, rows=1):
    with Drawing(Draws(torch.tensor([seed, update], dtype=torch.int32).unbind(), rows, SOURCE)):
        return function()


def plain_loop(net, batches, lr=0.1, loss=lambda a, y: 0.5 * ((a - y) ** 2).sum(1).mean()):
    stepper = torch.optim.SGD(net.parameters(), lr)
    for x, y in batches:
        stepper.zero_grad()
        loss(net(x), y).backward()
        stepper.step()
    return net


def assert_same(net, other):
    torch.testing.assert_close(net.state_dict(), other.state_dict(), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize(
    ("function", "law"),
    [
        (lambda: torch.randn(400, 500), stats.norm()),
        (lambda: torch.rand((400, 500), dtype=torch.float64), stats.uniform()),
        (lambda: torch.normal(2.0, 3.0, size=(400, 500)), stats.norm(2, 3)),
        (lambda: torch.empty(400, 500).uniform_(-1, 1), stats.uniform(-1, 2)),
        (lambda: torch.distributions.Normal(torch.zeros(500), 2).sample((400,)), stats.norm(0, 2)),
        (lambda: torch.randint(3, 10, (400, 500)) + torch.rand(400, 500), stats.uniform(3, 7)),
        (lambda: torch.full((400, 500), 0.5).bernoulli() + torch.rand(400, 500), stats.uniform(0, 2)),
    ],
)
def test_draws_follow_their_law_and_are_unrelated(function, law):
    stream = torch.get_rng_state()
    own, later, others = (drawn(function, *noise).double().numpy() for noise in ((1, 1), (1, 2), (2, 1)))
    assert stats.kstest(own.ravel(), law.cdf).pvalue > 1e-4 and torch.equal(stream, torch.get_rng_state())
    for other in (later, others, np.roll(own, 1, 0), np.roll(own, 1, 1)):
        assert abs(np.corrcoef(own.ravel(), other.ravel())[0, 1]) < 4.5 / own.size**0.5
    # As for independent numbers, the singular values stay within Marchenko and Pastur's bound.
    assert np.linalg.norm((own - law.mean()) / law.std(), 2) < 1.03 * (400**0.5 + 500**0.5)


@pytest.mark.parametrize("engine", ["kernel", "matrix", "compiled", "eager"])
@pytest.mark.parametrize("batch", [1, 4, 20])
@pytest.mark.parametrize("source", [gaussian, drifting])
def test_a_source_trains_as_a_plain_loop_on_its_draws(source, batch, engine):
    method = "delta" if engine in ("kernel", "matrix") else "autograd"
    run = rp.train(
        mlp(), source, updates=25, steps_per_epoch=10, batch_size=batch, method=method, engine=engine, shuffle_seed=3
    )
    arguments = [(batch,) if source is gaussian else (batch, torch.tensor(k)) for k in range(25)]
    batches = [drawn(lambda own=own: source(*own), 3, k + 1, batch) for k, own in enumerate(arguments)]
    assert_same(run.net, plain_loop(mlp(), batches))
    assert (run.updates, run.epochs, run.status, run.notes) == (25, 2, "finished", [])


@pytest.mark.parametrize("engine", ["kernel", "matrix"])
@pytest.mark.parametrize("batch", [1, 4, 20])
def test_each_member_draws_its_own_rows(batch, engine):
    options = {
        "updates": 20,
        "batch_size": batch,
        "engine": engine,
        "feedback": "random",
        "record": "loss",
        "at": [7, 20],
    }
    result = rp.sweep([5, 3, 2], drifting, activation="tanh", seeds=range(4), dtype=torch.float64, **options)
    alone = rp.train(mlp(3), drifting, shuffle_seed=3, **options)
    assert_same(result.net(3), alone.net)
    torch.testing.assert_close(result.history["loss"][3], alone.history["loss"])
    assert result.table.loss[3] == pytest.approx(alone.loss) == alone.history["loss"][1].item()


def test_a_source_is_learned_resumed_and_stopped_at_its_target():
    stream = torch.get_rng_state()
    whole, part = (rp.train(mlp(), gaussian, updates=count, lr=0.02) for count in (20_000, 7_003))
    assert_same(rp.train(part.net, gaussian, resume=part, updates=12_997).net, whole.net)
    assert whole.loss == pytest.approx(whole.losses[-20:].mean(), rel=0.3) and whole.loss < 0.1 * whole.losses[0]
    stopped = rp.train(mlp(), gaussian, updates=20_000, lr=0.02, target_loss=3 * whole.loss)
    assert stopped.status == "converged" and stopped.updates < 20_000 and stopped.loss <= 3 * whole.loss
    assert torch.equal(stream, torch.get_rng_state())


def test_a_sweep_on_a_source_is_resumed_with_its_rows():
    options = {"seeds": range(3), "momentum": 0.5, "lr": 0.02}
    whole, part = (rp.sweep(mlp(), drifting, updates=count, **options) for count in (1500, 1007))
    torch.testing.assert_close(
        rp.sweep(mlp(), drifting, resume=part, updates=493).weights, whole.weights, rtol=0, atol=0
    )


def test_a_source_may_give_class_numbers_and_whole_inputs():
    def labelled(rows):
        x = torch.randn(rows, 5, dtype=torch.float64)
        return x, (x @ TEACHER).argmax(1)

    def tokens(rows):
        x = torch.randint(6, (rows, 2))
        return x, (x[:, 0] > x[:, 1]).long()

    run = rp.train(mlp(output="softmax"), labelled, loss="cross_entropy", updates=5000, record="accuracy")
    assert run.history["accuracy"][-1] > 0.9 and not run.notes
    torch.manual_seed(0)
    module = nn.Sequential(nn.Embedding(6, 3), nn.Flatten(), nn.Linear(6, 2))
    run = rp.train(module, tokens, loss=nn.CrossEntropyLoss(), updates=3000, batch_size=8, record="accuracy")
    assert run.history["accuracy"][-1] > 0.9 and (run.engine, run.notes) == ("kernel", [])


def test_a_mixture_of_gaussians_compiles():
    def mixture(rows):
        labels = torch.randint(2, (rows,))
        return 3 * TEACHER.T[labels] + torch.randn(rows, 5), labels

    run = rp.train(mlp(output="softmax"), mixture, loss="cross_entropy", updates=500, record="accuracy")
    assert run.history["accuracy"][-1] > 0.95 and not run.notes


def test_a_changed_teacher_takes_effect():
    teacher = TEACHER.clone()

    def source(rows):
        return (x := torch.randn(rows, 5, dtype=torch.float64)), x @ teacher

    net = rp.MLP([5, 2], output="identity", bias=False, seed=0, dtype=torch.float64)
    rp.train(
        net, source, updates=2000, lr=0.05, callback=lambda run: run.epochs == 100 and teacher.neg_() is None, every=100
    )
    torch.testing.assert_close(net.layers[0].weight.T, -TEACHER)


def from_numpy(rows):
    x = np.random.default_rng(int(torch.randint(2**30, ()))).standard_normal((rows, 5))
    return x, x[:, :2]


def test_a_source_that_cannot_compile_feeds_the_kernel_and_says_so():
    with pytest.warns(RuntimeWarning, match="source is not compiled"):
        run = rp.train(mlp(1), from_numpy, updates=300, batch_size=3, shuffle_seed=1)
        result = rp.sweep(
            [5, 3, 2], from_numpy, activation="tanh", seeds=range(2), dtype=torch.float64, updates=300, batch_size=3
        )
    assert run.engine == "kernel" and run.loss < 0.1
    assert_same(run.net, rp.train(mlp(1), from_numpy, updates=300, batch_size=3, shuffle_seed=1, engine="matrix").net)
    assert_same(run.net, result.net(1))


def test_a_source_that_counts_its_calls_is_never_frozen():
    calls = [0]

    def source(rows):
        calls[0] += 1
        return torch.ones(rows, 5), torch.full((rows, 2), float(calls[0] > 100))

    with pytest.warns(RuntimeWarning, match="variables of its own"):
        run = rp.train(mlp(), source, updates=300)
    assert run.net(torch.ones(1, 5)).min() > 0.9


class Jittered(Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return X[row] + 0.1 * torch.randn(5), Y[row]


LOADERS = {
    "shuffled": lambda: DataLoader(TensorDataset(X, Y), 4, shuffle=True),
    "own generator": lambda: DataLoader(
        TensorDataset(X, Y), 4, shuffle=True, generator=torch.Generator().manual_seed(1)
    ),
    "subset": lambda: DataLoader(Subset(TensorDataset(X, Y), torch.arange(3, 20)), 5, shuffle=True, drop_last=True),
    "augmented": lambda: DataLoader(Jittered(), 6, shuffle=True),
    "uneven": lambda: DataLoader(TensorDataset(X, Y), batch_sampler=[[0, 1], [2, 3, 4, 5, 6], [9], [7, 8]]),
}


@pytest.mark.filterwarnings("ignore:the loader's batches differ")
@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_keeps_its_own_batches(kind):
    def seeded():
        torch.manual_seed(4)
        return LOADERS[kind]()

    plain = plain_loop(mlp(), itertools.chain.from_iterable([seeded()] * 3))
    for engine in (None, "matrix"):
        assert_same(rp.train(mlp(), seeded(), epochs=3, engine=engine).net, plain)
    both = rp.compare(mlp(), seeded(), epochs=3)
    assert_same(both.autograd.net, plain)
    assert both.weight_gap < 1e-12 and both.gradient_gap < 1e-10
    result = rp.sweep(
        [5, 3, 2], seeded(), activation="tanh", seeds=[1, 0], momentum=[0, 0.5], dtype=torch.float64, epochs=3
    )
    assert_same(result.net(1), plain)
    blocks = rp.sweep(mlp(), seeded(), method=["delta", "autograd"], epochs=3)
    assert_same(blocks.net(0), blocks.net(1))


def test_the_running_loss_of_uneven_batches_is_the_mean_over_their_rows():
    run = rp.train(mlp(), LOADERS["uneven"](), epochs=1, lr=1e-30, engine="matrix")
    assert run.losses[0] == pytest.approx(0.5 * ((run.net(X[:10]) - Y[:10]) ** 2).sum(1).mean().item()) == run.loss


def test_a_dataset_trains_as_its_table_and_is_read_again_in_each_epoch():
    class Counted(Dataset):
        reads = 0

        def __len__(self):
            return len(X)

        def __getitem__(self, row):
            Counted.reads += 1
            return X[row].numpy(), Y[row].numpy()

    options, stream = {"epochs": 3, "batch_size": 4}, torch.get_rng_state()
    table = rp.train(mlp(), X, Y, validation=(X, Y), **options)
    for dataset in (TensorDataset(X, Y), Counted()):
        run = rp.train(
            mlp(), dataset, validation=DataLoader(TensorDataset(X, Y), 7, generator=torch.Generator()), **options
        )
        assert_same(run.net, table.net)
        assert np.array_equal(run.validation_losses, table.validation_losses)
    assert Counted.reads == 3 * len(X) and torch.equal(stream, torch.get_rng_state())


def test_an_endless_loader_ends_with_its_updates():
    class Endless(IterableDataset):
        def __iter__(self):
            return itertools.cycle(zip(X, Y, strict=True))

    loader = DataLoader(Endless(), 4)
    assert rp.train(mlp(), Endless(), updates=9, batch_size=4).checkpoint.batching == (36, 4)
    assert_same(rp.train(mlp(), loader, updates=9).net, plain_loop(mlp(), itertools.islice(loader, 9)))


class Wrapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = mlp(torch.initial_seed())

    def forward(self, x):
        return self.inner(x) * 1


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["kernel", "matrix"])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("net", "batch"), [([5, 3, 2], 1), ([5, 3, 2], 20), ([5, 90, 2], 4), (Wrapped, 2), (Wrapped, 9)]
)
def test_each_member_may_have_a_table_of_its_own(net, batch, masked, engine):
    x = torch.randn(3, 23, 5, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    y, masks = (x @ TEACHER).tanh(), {"validation_masks": torch.arange(23) % 4 == 0}
    options = {"epochs": 2, "batch_size": batch, "engine": engine, "dtype": torch.float64, "lr": [0.1, 0.05]}
    options |= {"record": ["r2", "gradient_norm"], "at": [2]} | ({} if net is Wrapped else {"activation": "tanh"})
    result = rp.sweep(
        net,
        x,
        y,
        own_tables=net is Wrapped or None,
        **options,
        **masks if masked else {"validation": (x[:, :7], -y[:, :7])},
    )
    alone = rp.sweep(
        net, x[2], y[2], seeds=[2], **options, **masks if masked else {"validation": (x[2, :7], -y[2, :7])}
    )
    assert_same(result.net(5), alone.net(1))
    columns = ["loss", "r2", "validation_loss", "validation_r2"]
    np.testing.assert_allclose(result.table.loc[5, columns].astype(float), alone.table.loc[1, columns].astype(float))
    torch.testing.assert_close(*({name: own[-1] for name, own in each.history.items()} for each in (result, alone)))


def test_perceptrons_learn_their_own_labels_of_shared_inputs():
    x, _ = rp.datasets.xor()
    labels = torch.tensor(list(itertools.product([0.0, 1.0], repeat=4)))[..., None]
    assert (rp.sweep(rp.Perceptron(2), x, labels, epochs=200).table.accuracy == 1).sum() == 14


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        (gaussian, {}, "updates="),
        (gaussian, {"updates": 5, "batch_size": None}, "no full batch"),
        (gaussian, {"updates": 5, "y": Y}, "leave y out"),
        (gaussian, {"updates": 5, "optimizer": "lm"}, "fixed rows"),
        (gaussian, {"updates": 2**31}, "at most"),
        (lambda rows: (X, Y), {"updates": 5}, "asked for 1024 rows"),
        (lambda rows: X, {"updates": 5}, "returns a pair"),
        (lambda rows: (torch.rand(rows, 4), torch.rand(rows, 2)), {"updates": 5}, "the source's x has shape"),
        (DataLoader(TensorDataset(X, Y)), {"batch_size": 2}, "keeps its own batches"),
        (DataLoader(TensorDataset(X)), {}, "must give pairs"),
        (Jittered(), {"row_weights": torch.arange(23)}, "cannot be weighted"),
        (X, {"y": Y, "steps_per_epoch": 3}, "is for a source"),
    ],
)
def test_bad_rows_name_their_cause(rows, options, cause):
    net = mlp()
    with pytest.raises(ValueError, match=cause):
        rp.train(net, rows, **options)
    assert_same(net, copy.deepcopy(mlp()))
