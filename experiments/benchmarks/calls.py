"""The smaller features, and what a call costs beyond its training."""

import contextlib
import io
import tempfile
import warnings
from functools import partial
from itertools import chain

import numpy as np
import torch
from scipy.optimize import least_squares
from sklearn.linear_model import Perceptron
from sklearn.neural_network import MLPClassifier, MLPRegressor

import retroprop as rp
from experiments.benchmarks import peers
from experiments.benchmarks.one_net import drawn_sizes
from experiments.benchmarks.race import Table, Task, ours, ratio


def features(options):
    table, timer = Table("Other features", "feature", "retroprop", "peer", "the peer is", "lead"), options.timer
    draw = np.random.default_rng(options.seed)
    for rows, inputs in ((100, 2), (5000, int(draw.integers(10, 50))), (20_000, 200))[: 1 if options.quick else 3]:
        seconds = timer.per_epoch(perceptrons(draw.normal(size=(rows, inputs)), draw.integers(2, size=rows)))
        mine, theirs = (seconds[name] / rows * 1e9 for name in ("ours", "theirs"))
        table.row(f"Perceptron, {inputs} inputs, ns a row", mine, theirs, "scikit-learn", ratio(theirs / mine, 2))
    drawn = [
        (int(draw.integers(*rows)), int(draw.integers(*n)))
        for rows, n in (((40, 150), (3, 10)), ((300, 900), (10, 30)))
    ]
    fits = [curve_fit(*size) for size in ((200, 10), *drawn, (3000, 50))[: 1 if options.quick else None]]
    for feature, peer, calls in chain(fits, perceptron_calls(draw), [checker()], estimators(draw)):
        ms = {name: seconds * 1e3 for name, seconds in timer.briefly().per_call(calls).items()}
        lead = ratio(ms["theirs"] / ms["ours"], 2 if "MINPACK" in peer else 1)
        table.row(f"{feature}, ms", ms["ours"], ms["theirs"], peer, lead)


def perceptrons(x, y):
    def mine(epochs):
        rp.train(rp.Perceptron(x.shape[1], seed=0, dtype=torch.float64), x, y, epochs=epochs, progress=False)

    return {"ours": mine, "theirs": lambda epochs: Perceptron(max_iter=epochs, tol=None).fit(x, y)}


def perceptron_calls(draw):
    """A fit so short that its start-up counts, and the answers."""
    rows, inputs = int(draw.integers(20, 200)), int(draw.integers(2, 20))
    x, y = draw.normal(size=(rows, inputs)), draw.integers(2, size=rows)
    fits = {name: partial(fit, 20) for name, fit in perceptrons(x, y).items()}
    yield f"Perceptron, 20 epochs on {rows} rows of {inputs}", "scikit-learn", fits
    net, model = rp.Perceptron(inputs, seed=0, dtype=torch.float64), fits["theirs"]()
    yield (
        "Perceptron, the answers for those",
        "scikit-learn",
        {"ours": lambda: net(x), "theirs": lambda: model.predict(x)},
    )


def curve_fit(rows, n):
    x = np.linspace(-3, 3, rows)[:, None]
    y, net = np.sin(x * n / 10), rp.MLP([1, n, 1], activation="tanh", seed=0, dtype=torch.float64)

    def misses(w):
        return np.tanh(x * w[:n] + w[n : 2 * n]) @ w[2 * n : -1] + w[-1] - y[:, 0]

    def jacobian(w):
        a = np.tanh(x * w[:n] + w[n : 2 * n])
        return np.column_stack([(delta := (1 - a * a) * w[2 * n : -1]) * x, delta, a, x**0])

    start = torch.nn.utils.parameters_to_vector(net.parameters()).detach().numpy()

    def mine(steps):
        torch.nn.utils.vector_to_parameters(torch.tensor(start), net.parameters())
        return rp.train(net, x, y, optimizer="lm", epochs=steps).epochs

    def theirs(steps):
        return least_squares(misses, start, jacobian, method="lm", max_nfev=steps, ftol=1e-15, xtol=1e-15).nfev

    steps = min(mine(100), theirs(100))  # either may reach a minimum sooner; ours counts only the steps that it keeps
    calls = {"ours": partial(mine, steps), "theirs": partial(theirs, steps)}
    return f"{steps} steps of Levenberg–Marquardt, 1-{n}-1 on {rows:,} rows", "SciPy's MINPACK", calls


def checker():
    task = Task([7, 8, 8, 4], 16, dtype=torch.float64)
    net, x, y = task.net(), torch.from_numpy(task.x), torch.from_numpy(task.y)
    names = [name for name, _ in net.named_parameters()]

    def loss(*parameters):
        return ((torch.func.functional_call(net, dict(zip(names, parameters, strict=True)), x) - y) ** 2).sum()

    calls = {"ours": lambda: rp.assert_gradients(net, x, y)}
    calls["theirs"] = lambda: torch.autograd.gradcheck(loss, tuple(net.parameters()))
    return "Checking 7-8-8-4", "gradcheck", calls


def twins(kind, **options):
    """An estimator of ours and one of scikit-learn's, each with one net of the same shape."""
    mine = getattr(rp, kind)((64, 64), activation="relu", optimizer="adam", members=1, early_stopping=False, **options)
    theirs = {"Classifier": MLPClassifier, "Regressor": MLPRegressor}[kind]
    return {
        "ours": mine,
        "theirs": theirs(hidden_layer_sizes=(64, 64), batch_size=64, max_iter=20, n_iter_no_change=20),
    }


def estimators(draw):
    x = draw.normal(size=(5000, 20))
    product = x[:, 0] * x[:, 1]

    def fit(model, y):
        with warnings.catch_warnings(action="ignore"):
            assert model.fit(x, y).score(x, y) > 0.85

    def race(feature, models, call):
        return feature, "scikit-learn", {name: partial(call, model) for name, model in models.items()}

    for kind, y in (("Regressor", product), ("Classifier", product > 0)):
        models = twins(kind, epochs=20, batch_size=64)
        yield race(f"{kind}.fit, 20 epochs on 5,000 rows", models, partial(fit, y=y))


def overheads(options):
    table, timer = Table("Overheads", "case", "retroprop", "baseline", "the baseline is", "ratio"), options.timer

    def row(case, baseline, calls, limit, unit=1e3):
        for call in calls:
            call()
        mine, base = (unit * seconds for seconds in timer.best(dict(enumerate(calls))).values())
        table.row(case, mine, base, baseline, ratio(mine / base, limit, at_most=True))

    for task in (Task([2, 4, 4, 1], 4), Task([64, 32, 10], 100))[: 1 if options.quick else 2]:
        for way in ("delta", "autograd"):
            calls = [
                lambda racer=racer, task=task: racer(100 // task.rows)
                for racer in (ours(task, method=way), peers.torch_loop(task))
            ]
            row(f"100 updates of {task.name}, {way}, ms", "a PyTorch loop", calls, 1)
    draw = np.random.default_rng(options.seed)
    tasks = [Task([2, 4, 4, 1], 4), Task([64, 32, 10], 100), Task(drawn_sizes(draw, 40), int(draw.integers(1, 50)))]
    for task in tasks[: 1 if options.quick else None]:
        net, x = task.net(), torch.from_numpy(task.x)
        calls = [lambda f=f, x=x: [f(x) is None for _ in range(2000)] for f in (net, peers.sequential(net))]
        row(f"net(x) of {task.name}, µs", "nn.Sequential", calls, 1, unit=1e6 / 2000)
    for task in (Task([2, 4, 4, 1], 4), Task([64, 32, 10], 5000), Task([784, 256, 10], 5120, 128))[
        : 1 if options.quick else 3
    ]:
        epochs = round(3 * timer.seconds / timer.per_epoch({"ours": ours(task)})["ours"])
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
            racers = (ours(task, log_dir=folder, progress=True), ours(task))
            calls = [lambda racer=racer, epochs=epochs: racer(epochs) for racer in racers]
            row(f"logging and progress, {task.name}, ms", "neither", calls, 1.1)
    task = Task([20, 40, 40, 1])
    own = rp.Activation(lambda s: 1.7159 * torch.tanh(s), lambda s, a: 1.7159 - a * a * (1 / 1.7159))
    epochs = round(3000 * timer.seconds)
    calls = [
        lambda f=f: rp.train(rp.MLP(task.sizes, activation=f, seed=0), task.x, task.y, lr=0.01, epochs=epochs)
        for f in (own, "tanh")
    ]
    row("a user's scaled tanh, ms", "the built-in tanh", calls, 1.2)
