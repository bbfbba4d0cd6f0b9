"""What a user does with each public name. A scenario takes a device and a folder, and returns numbers to compare."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from typer.testing import CliRunner

import retroprop as rp
from retroprop.cli.main import app

SCENARIOS = {}
WAYS = ("delta", "autograd")
X = np.random.default_rng(0).normal(size=(20, 2)).astype(np.float32)
Y = (X[:, :1] * X[:, 1:] > 0).astype(np.float32)
MASKS = np.arange(20) % 3 == np.arange(3)[:, None]
WEIGHTS = np.arange(20) % 4


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def net(device, sizes=(2, 3, 1), **options):
    return rp.MLP(list(sizes), seed=0, device=device, **options)


def seeded(build, device):
    """The same start on every device."""
    with torch.random.fork_rng([]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        return build().to(device)


def module():
    with torch.device("cpu"):  # whose generator gives the same start on every machine
        return nn.Sequential(nn.Linear(2, 4), nn.LayerNorm(4), nn.Tanh(), nn.Dropout(0.2), nn.Linear(4, 1))


def own_module(device):
    return seeded(module, device)


def ending(run):
    assert isinstance(run, rp.Run)
    return [run.loss, run.losses, *run.net.parameters()]


def table_of(result):
    assert isinstance(result, rp.SweepResult)
    return [result.table.select_dtypes("number").to_numpy(float), *result.net(len(result) - 1).parameters()]


def command(name, *arguments):
    result = CliRunner().invoke(app, [*name.split(), *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def csv(folder):
    np.savetxt(path := folder / "rows.csv", np.hstack([X, Y]), delimiter=",", header="a,b,t", comments="")
    return path


@scenario
def training(device, folder):
    options = {"validation": (X[:5], Y[:5]), "patience": 2, "audit": 2, "row_weights": WEIGHTS, "batch_size": 3}
    return [ending(rp.train(net(device), X, Y, method=way, epochs=4, log_dir=folder, **options)) for way in WAYS]


@scenario
def training_in_torch(device, folder):
    options = {"optimizer": rp.adam(), "schedule": rp.Schedule("cosine", 3), "epochs": 3, "batch_size": 7}
    pairs = zip(WAYS, ("matrix", "eager"), strict=True)
    return [ending(rp.train(net(device), X, Y, method=way, engine=engine, **options)) for way, engine in pairs]


@scenario
def comparing(device, folder):
    frozen = net(device, activation=rp.leaky_relu(0.2))
    frozen.layers[0].weight.requires_grad_(False)
    both = rp.compare(frozen, X, Y, epochs=2, optimizer=rp.rmsprop(), loss=rp.huber(0.3), clip_norm=0.1, l1=0.01)
    assert isinstance(both, rp.Comparison) and both.weight_gap < 1e-3
    return ending(both.delta)


@scenario
def levenberg_marquardt(device, folder):
    both = rp.compare(net(device), X, Y, epochs=2, optimizer="lm", row_weights=WEIGHTS, audit=1)
    return ending(both.delta), table_of(rp.sweep([2, 3, 1], X, Y, optimizer="lm", epochs=2, device=device))


@scenario
def perceptrons(device, folder):
    rows = rp.datasets.and_()
    runs = [rp.train(rp.Perceptron(2, seed=0, device=device), *rows, optimizer=o, epochs=5) for o in ("sgd", "random")]
    ties = rp.sweep(rp.Perceptron(2, device=device), *rows, init="zeros", lr=[0.25, 0.5], epochs=20, seeds=range(2))
    assert runs[0].message and runs[0].separable
    return ending(runs[0]), table_of(ties), rp.StepNetwork.xor().to(device, torch.float32)(rows[0])


@scenario
def callbacks_and_resuming(device, folder):
    def change(run):
        run.net.set_w(1, 1, 1, 0.0)

    def interrupt(run):
        raise KeyboardInterrupt

    rp.save(rp.train(net(device), X, Y, optimizer="adam", epochs=2, callback=change, row_weights=WEIGHTS), folder / "r")
    loaded = rp.load(folder / "r")
    run = rp.train(loaded.net.to(device), X, Y, epochs=2, resume=loaded)
    try:
        rp.train(run.net, X, Y, epochs=2, resume=run, callback=interrupt)
    except rp.Interrupted as stop:
        return ending(stop.result)


@scenario
def own_starts(device, folder):
    def halves(weights):
        return weights.fill_(0.5)

    return [list(net(device, init=init).parameters()) for init in ("book", "normal", "zeros", "he", halves)]


@scenario
def own_formulas(device, folder):
    gain = torch.tensor([1.5], device=device)
    bent = rp.Activation(lambda s: torch.tanh(gain * s), lambda s, a: gain * (1 - a * a), name="bent")
    loss = rp.Loss(lambda a, y: (a - y) ** 4, lambda a, y: 4 * (a - y) ** 3, name="fourth")
    rule = rp.UpdateRule(lambda w, g, s: w - s.lr * g.tanh(), name="soft")
    options = {"loss": loss, "optimizer": rule, "lr": 0.1, "epochs": 2}
    swept = rp.sweep([2, 3, 1], X, Y, activation=bent, device=device, folder=folder / "blocks", **options)
    return ending(rp.train(net(device, activation=bent), X, Y, method="autograd", **options)), table_of(swept)


class Gain(rp.Layer):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(2))

    def forward(self, x):
        return x * self.gain

    def backward(self, error, output, x):
        return error * self.gain, {"gain": (error * x).sum(0)}


@scenario
def modules(device, folder):
    runs = [rp.train(own_module(device), X, Y, method=way, epochs=2, batch_size=5, lr=0.05) for way in WAYS]
    rp.save(runs[0].net, folder / "net")
    loaded = rp.load(folder / "net", module=own_module(device))
    classes = seeded(lambda: nn.Sequential(Gain(), nn.Linear(2, 2)), device)
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0], device=device))
    runs.append(rp.train(classes, X, Y[:, 0].astype(int), loss=loss, epochs=2, batch_size=5, lr=0.05))
    assert rp.check_gradients(classes, X, Y[:, 0].astype(int), loss=nn.CrossEntropyLoss()).ok
    return [*map(ending, runs), *loaded.parameters()]


@scenario
def modules_in_torch(device, folder):
    normed = seeded(lambda: nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Dropout(0.2), nn.Linear(3, 1)), device)
    return ending(rp.train(normed, X, Y, engine="matrix", epochs=2, batch_size=10, lr=0.05, audit=1))


@scenario
def records(device, folder):
    record = ["loss", "accuracy", "weights", "gradient_norm", "sharpness", "angle", {"sum": lambda own: own(X).sum()}]
    options = {"record": record, "at": [0, 3, 40], "epochs": 2, "feedback": "random"}
    run, swept = (
        rp.train(net(device), X, Y, **options),
        rp.sweep([2, 3, 1], X, Y, seeds=[0, 1], device=device, **options),
    )
    assert isinstance(run.history, rp.History) and len(run.history.frame()) == 3
    return [[history[name] for name in history] for history in (run.history, swept.history)]


def wave(rows, update):
    x = torch.rand(rows, 2, device="cpu")
    return x, (x[:, :1] + update / 100).sin().abs()


@scenario
def sources(device, folder):
    options = {"updates": 12, "batch_size": 4}
    runs = [rp.train(net(device), wave, engine=engine, **options) for engine in (None, "matrix")]
    mixing = torch.tensor([[0.25], [0.5]])  # on torch's default device, like the draws

    def mixtures(rows):
        return (x := torch.rand(rows, 2)), x @ mixing

    # The loss is measured on draws from the device's own generator, so only the weights are the CPU's.
    mixed = [list(rp.train(net(device), mixtures, engine=e, **options).net.parameters()) for e in (None, "matrix")]
    return [*map(ending, runs), mixed, table_of(rp.sweep([2, 3, 1], wave, seeds=range(3), device=device, **options))]


@scenario
def loaders(device, folder):
    rows = TensorDataset(torch.from_numpy(X), torch.from_numpy(Y))
    given = (rows, DataLoader(rows, 5))
    swept = rp.sweep([2, 3, 1], given[1], seeds=range(2), epochs=2, device=device)
    return [*(ending(rp.train(net(device), own, epochs=2)) for own in given), table_of(swept)]


@scenario
def learning_rules(device, folder):
    def by_hand(layers, y):
        assert all(isinstance(layer, rp.Signals) for layer in layers)
        return [(layer.deltas.T @ layer.inputs, layer.deltas.sum(0)) for layer in layers]

    options = {"learning_rule": by_hand, "feedback": "direct", "epochs": 2, "batch_size": 4}
    runs = [rp.train(net(device), X, Y, engine=engine, **options) for engine in (None, "matrix")]
    signals = [rp.signals(net(device), X, Y, method=way, feedback="random") for way in WAYS]
    return [*map(ending, runs), [layer.deltas for layers in signals for layer in layers]]


@scenario
def own_loop(device, folder):
    nets = [net(device), own_module(device).eval()]
    losses = [rp.backward(own, X, Y, method=way) for own in nets for way in WAYS]
    return losses, [parameter.grad for own in nets for parameter in own.parameters()]


@scenario
def derivatives(device, folder):
    return [
        [
            rp.gradients(own, X, Y, method=way, row_weights=WEIGHTS),
            rp.row_gradients(own, X, Y, method=way),
            rp.jacobian(own, X, method=way),
        ]
        for own in (net(device), own_module(device).eval())
        for way in WAYS
    ]


@scenario
def checking(device, folder):
    slip = rp.check_gradients(net(device, activation=rp.Activation(torch.tanh, lambda s, a: 1 - a)), X, Y)
    assert isinstance(slip, rp.GradientReport) and slip.verdict == "fail" and str(slip) and slip.figure()
    rp.assert_gradients(net(device, activation="relu"), X, Y, row_weights=WEIGHTS)
    labels = torch.tensor(Y[:, 0], device=device).long()
    linear, x = seeded(lambda: nn.Linear(2, 2), device), torch.tensor(X, device=device)
    rp.assert_gradients(linear, x, labels, loss=nn.functional.cross_entropy, gradient="autograd")

    def reversed_sign(own, x, y):
        return [-part for part in rp.gradients(own, x, y).values()]

    return len(rp.check_gradients(net(device), X, Y, gradient=reversed_sign).diagnoses)


@scenario
def explaining(device, folder):
    step = rp.explain(net(device), X, Y, steps=2)
    return len(step.markdown().splitlines()), len(str(rp.formula(net(device))).splitlines())


@scenario
def sweeps(device, folder):
    options = {"seeds": range(40), "lr": [0.1, 3.0], "epochs": 6, "target_loss": 0.12, "device": device}
    result = rp.sweep([2, 3, 1], X, Y, log_dir=folder, folder=folder / "blocks", **options)
    result.to_csv(folder / "table.csv")
    ensemble = result.ensemble(2)
    assert isinstance(ensemble, rp.Ensemble) and result.plot_curves()
    rp.save(ensemble, folder / "ensemble")
    further = rp.sweep([2, 3, 1], X, Y, resume=result, epochs=2)
    curves = further.curves().select_dtypes("number").to_numpy(float)
    return table_of(result), table_of(further), ensemble(X), result.weights, curves, rp.load(folder / "ensemble")(X)


@scenario
def sweeps_with_own_rows(device, folder):
    options = {"seeds": range(3), "epochs": 3, "device": device, "batch_size": 7}
    masked = [
        rp.sweep([2, 3, 1], X, Y, validation_masks=MASKS, patience=1, method="autograd", engine=engine, **options)
        for engine in (None, "eager")
    ]
    started = rp.sweep([2, 3, 1], X, Y, starts=[net(device)] * 3, row_weights=MASKS + 1.0, **options)
    tables = rp.sweep([2, 3, 1], np.stack([X, -X, 2 * X]), np.stack([Y] * 3), **options)
    return [table_of(result) for result in (*masked, started, tables)]


@scenario
def sweeps_of_modules(device, folder):
    options = {"seeds": range(3), "epochs": 2, "batch_size": 5, "lr": 0.05, "device": device}
    return [table_of(rp.sweep(module, X, Y, engine=engine, **options)) for engine in (None, "matrix")]


@scenario
def estimators(device, folder):
    options = {"hidden_layers": [4], "epochs": 2, "members": 2, "random_state": 0, "device": device}
    x, y = np.tile(X, (3, 1)), np.tile(Y[:, 0], 3)
    models = [rp.Regressor(**options).fit(x, y), rp.Classifier(**options, method="autograd").fit(x, y)]
    rp.save(models[0], folder / "model")
    streamed = rp.Regressor(**options).partial_fit(X[:5], Y[:5, 0]).partial_fit(X[5:7], Y[5:7, 0])
    assert np.isfinite(rp.Regressor(device=device, epochs=2, random_state=0).fit(X, Y[:, 0]).predict(X)).all()
    answers = [model.predict(X) for model in (models[0], rp.load(folder / "model"), streamed)]
    return answers, models[1].predict_proba(X), models[0].inputs(X)


@scenario
def figures(device, folder):
    both = rp.compare(net(device), X, Y, epochs=2, record=["weights", "loss"])
    run, line = both.delta, np.linspace(0, 1, 5)[:, None]
    trace = rp.minimum.gradient_descent(rp.minimum.parabola, 1.0, steps=3)
    drawn = [
        rp.figures.network(run.net),
        rp.figures.decision_regions(run.net, X, Y),
        rp.figures.decision_history(run, X, Y),
        rp.figures.decision_plane(rp.Perceptron(2, seed=0, device=device), *rp.datasets.and_()),
        rp.figures.clock_digits(net(device, [7, 4]), *rp.datasets.digits()),
        rp.figures.descent_paths(rp.minimum.parabola, [trace]),
        rp.figures.fitted_series(net(device, [1, 1]), line, line),
        rp.figures.history(run, "loss"),
        rp.figures.loss_curves(run),
        rp.figures.overview(both, X, Y),
        rp.figures.animate(run, X, Y, frames=2).show_frame(1),
    ]
    rp.figures.save({"curves": drawn[-3]}, folder)
    return [image.get_array().data for image in drawn[1].axes[0].images], len(drawn)


@scenario
def data_and_searches(device, folder):
    datasets, minimum = rp.datasets, rp.minimum
    (folder / "tiny.dt").write_text(
        "bool_in=0\nreal_in=1\nbool_out=1\nreal_out=0\ntraining_examples=1\nvalidation_examples=1\ntest_examples=1\n"
        "0.1 0\n0.2 1\n0.3 0\n"
    )
    split = datasets.series_split()
    assert isinstance(split, datasets.Split)
    tables = [
        datasets.xor(),
        datasets.and_(),
        datasets.or_(),
        datasets.truth_table(max, 2),
        datasets.black_box(),
        datasets.digits(),
        split,
    ]
    tables += [datasets.series(), datasets.circles(), datasets.moons(), datasets.spirals(), datasets.breast_cancer()]
    start = torch.tensor(1.0, device=device)
    traces = [minimum.halving_search(minimum.parabola, start), minimum.reversing_search(minimum.sextic, start)]
    traces += [minimum.gradient_descent(minimum.parabola, start, derivative=minimum.parabola_slope)]
    traces += minimum.restarts(minimum.gradient_descent, minimum.sextic, minimum.random_starts(-1, 1, 2))
    assert isinstance(traces[0], minimum.Trace) and isinstance(traces[0].rounds[0], minimum.Round)
    slopes = [minimum.slope(minimum.sextic, start), minimum.sextic_slope(start)]
    return tables, datasets.proben1(folder / "tiny.dt"), [trace.values[-1] for trace in traces], slopes


@scenario
def exercises(device, folder):
    assert rp.exercise.template("torch")
    rp.exercise.write(path := folder / "work.py", style="numpy", solved=True)
    report = rp.exercise.check(path)
    assert isinstance(report, rp.exercise.ExerciseReport) and report.ok
    command("exercise check", path)
    command("exercise train", path, "xor", "--epochs", 2, "--log-dir", folder)
    return ending(rp.exercise.train(path, net(device), X, Y, epochs=1))


@scenario
def the_book(device, folder):
    names = [name for name in rp.book.EXPERIMENTS if name != "diabetes"]  # which needs a file that we cannot ship
    results = list(rp.book.run_all(names, device=device, epochs=2, seeds=2))
    assert len(results) == len(names) and rp.book.summary(results) is not None
    assert all(isinstance(result, rp.book.Result) and str(result) for result in results)
    assert rp.book.run("xor", device=device, epochs=2).figures
    return [result.agrees for result in results], list(rp.book.mazur(device)[0].parameters())


@scenario
def commands(device, folder):
    rows, on = csv(folder), ("--device", device)
    command("book", "worked", "--log-dir", folder, *on)
    command("check", *on)
    command("explain")
    command("sweep", "xor", "--seeds", 3, "--epochs", 2, "--no-log", *on)
    for recipe in ("default", "book"):
        chosen = ("--recipe", recipe) * (recipe == "book")
        command(
            "fit", rows, "--target", "t", "--out", folder / recipe, "--epochs", 2, "--seed", 0, "--no-log", *on, *chosen
        )
    assert command("formula", folder / "book")
    return [len(command("predict", folder / recipe, rows).splitlines()) for recipe in ("default", "book")]
