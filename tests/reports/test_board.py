import numpy as np
import pytest
import torch

import retroprop as rp
from retroprop.reports.events import EventFile
from tests.support import ENGINES, events, loss_of, mlp, on, rows

SIZES = [2, 4, 4, 1]
X, Y = rp.datasets.xor()


def values(reader, tag):
    return {event.step: event.value for event in reader.Scalars(tag)}


def hyperparameters(reader):
    from tensorboard.plugins.hparams import metadata

    content = reader.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    found = metadata.parse_session_start_info_plugin_data(content).hparams
    return {name: value.string_value or value.number_value for name, value in found.items()}


def test_the_files_hold_the_runs_values(tmp_path):
    both = rp.compare(mlp(SIZES), X, Y, lr=3, epochs=600, validation=(X[:2], Y[:2]), log_dir=tmp_path)
    assert sorted(path.name for path in tmp_path.rglob("*") if path.is_dir()) == ["autograd", "delta"]
    assert events(both.delta.log_dir).Tags() == events(both.autograd.log_dir).Tags()
    for run in (both.delta, both.autograd):
        reader, net = events(run.log_dir), run.net
        curves = {"running_loss": run.losses, "loss": run.training_losses, "validation_loss": run.validation_losses}
        assert values(reader, "loss")[0] == pytest.approx((0.5 * (mlp(SIZES)(X) - Y) ** 2).mean().item())
        for tag, curve in curves.items():
            logged = {epoch: value for epoch, value in values(reader, tag).items() if epoch}
            assert 100 < len(logged) < 250
            assert logged == pytest.approx({epoch: curve[epoch - 1] for epoch in [*logged, 600]}, rel=1e-6)
        assert values(reader, "accuracy")[600] == (net(X).round() == Y).double().mean() == 1
        assert values(reader, "gap/weights") == pytest.approx(both.weight_gaps, rel=1e-6, abs=0)
        assert values(reader, "gap/gradients") == pytest.approx(both.gradient_gaps, rel=1e-6, abs=0)
        hidden = torch.sigmoid(net.layers[0](X))
        saturated = values(reader, "saturated/layer 2 (layers.0)")[600]
        assert saturated == ((hidden <= 0.01) | (hidden >= 0.99)).double().mean() > 0
        for kind, tensors in (("weight", net.state_dict()), ("gradient", rp.gradients(net, X, Y))):
            w, u = tensors["layers.1.weight"], tensors["layers.1.bias"]
            expected = {
                f"{kind}_norm/w^(2) (layers.1.weight)": w.norm().item(),
                f"{kind}_norm/u^(3) (layers.1.bias)": u.norm().item(),
                f"{kind}s/layer 3 (layers.1)/w_{{4,2}}^(2)": w[1, 3].item(),
                f"{kind}s/layer 3 (layers.1)/u_3^(3)": u[2].item(),
            }
            assert {tag: values(reader, tag)[600] for tag in expected} == pytest.approx(expected, rel=1e-6)
        followed = values(reader, "weights/layer 2 (layers.0)/w_{2,3}^(1)")
        assert (followed[0], followed[600]) == pytest.approx((mlp(SIZES).w(1, 2, 3), net.w(1, 2, 3)), rel=1e-6)
        assert len(followed) == len(values(reader, "accuracy")) == 101 and not reader.Tags()["histograms"]
        assert [node.op for node in reader.Graph().node].count("sigmoid") == 3
        assert hyperparameters(reader).items() >= {"lr": 3, "layers": "2-4-4-1", "method": run.recipe.method}.items()


def test_a_larger_net_gets_histograms_but_none_of_two_numbers(tmp_path):
    run = rp.train(mlp([20, 10, 2]), *rows([20, 10, 2], 8), epochs=3, log_dir=tmp_path)
    reader, w = events(run.log_dir), run.net.layers[0].weight
    histogram = reader.Histograms("weights/w^(1) (layers.0.weight)")[-1].histogram_value
    assert (sum(histogram.bucket), histogram.min, histogram.max) == pytest.approx((200, w.min().item(), w.max().item()))
    singles = [tag for tag in reader.Tags()["scalars"] if tag.startswith("weights/")]
    assert singles == [f"weights/layer 3 (layers.1)/u_{i}^(3)" for i in (1, 2)]


def test_another_modules_weights_keep_torchs_names(tmp_path):
    net = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Tanh(), torch.nn.Linear(3, 1))
    run = rp.train(net, X, Y, epochs=3, log_dir=tmp_path)
    assert values(events(run.log_dir), "weights/0.weight[2, 1]")[3] == pytest.approx(net[0].weight[2, 1].item())


def test_numbers_get_r2(tmp_path):
    x, y = rows(SIZES, 20)
    run = rp.train(mlp(SIZES), x, y, epochs=3, log_dir=tmp_path)
    expected = 1 - ((run.net(x) - y) ** 2).mean() / y.var(correction=0)
    assert values(events(run.log_dir), "r2")[3] == pytest.approx(expected.item(), rel=1e-6)


def test_a_long_run_that_converges_early_still_draws_a_curve(tmp_path):
    run = rp.train(mlp(SIZES), X, Y, lr=3, epochs=10**7, target_loss=0.01, log_dir=tmp_path)
    reader = events(run.log_dir)
    assert len(values(reader, "running_loss")) >= 100 and 50 <= len(values(reader, "accuracy")) < 200


def test_a_second_run_gets_a_folder_of_its_own(tmp_path):
    first, second = (rp.train(mlp(SIZES), X, Y, epochs=epochs, log_dir=tmp_path) for epochs in (3, 5))
    assert (first.log_dir.name, second.log_dir.name) == ("delta", "delta-2")
    assert [list(values(events(run.log_dir), "loss")) for run in (first, second)] == [[*range(4)], [*range(6)]]


def hparams_table(folder):
    """The HParams tab's rows, from TensorBoard's own backend."""
    from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
    from tensorboard.context import RequestContext
    from tensorboard.plugins.base_plugin import TBContext
    from tensorboard.plugins.hparams import api_pb2, backend_context, list_session_groups

    runs = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(str(folder)).Reload()
    backend = backend_context.Context(TBContext(data_provider=data_provider.MultiplexerDataProvider(runs, str(folder))))
    request = api_pb2.ListSessionGroupsRequest(slice_size=100, allowed_statuses=api_pb2.Status.values())
    return list_session_groups.Handler(RequestContext(), backend, "", request).run().session_groups


def test_runs_whose_paths_end_alike_are_two_rows_of_hparams(tmp_path):
    expected = {}
    for top, lr in (("a", 0.5), ("b", 2)):
        run = rp.train(mlp(SIZES), X, Y, lr=lr, epochs=3, engine="matrix", log_dir=tmp_path / top / "runs" / "xor")
        expected[f"{top}/runs/xor/delta"] = (lr, pytest.approx(values(events(run.log_dir), "loss")[3]))
    found = {
        row.name: (row.hparams["lr"].number_value, {m.name.tag: m.value for m in row.metric_values}["loss"])
        for row in hparams_table(tmp_path)
    }
    assert found == expected


@pytest.mark.parametrize("engine", ENGINES)
def test_hparams_shows_the_losses_of_the_returned_net(engine, tmp_path):
    (x, y), held = rows(SIZES, 12), rows(SIZES, 12, seed=1)
    run = rp.train(mlp(SIZES), x, y, lr=1, validation=held, patience=7, log_dir=tmp_path, **on(engine))
    assert run.best_epoch < run.epochs
    [row] = hparams_table(tmp_path)
    shown = {metric.name.tag: metric.value for metric in row.metric_values}
    assert (shown["loss"], shown["validation_loss"]) == pytest.approx((loss_of(run.net, x, y), loss_of(run.net, *held)))


def test_hparams_tells_a_sweeps_formulas_apart_and_shows_their_measured_losses(tmp_path):
    unnamed = [rp.Activation(lambda s, k=k: k * s, lambda s, a, k=k: k) for k in (0.5, 1.0)]
    result = rp.sweep([2, 2, 1], X, Y, activation=unnamed, seeds=range(3), epochs=4, log_dir=tmp_path)
    shown = {
        row.hparams["activation"].string_value: {m.name.tag: m.value for m in row.metric_values}["loss"]
        for row in hparams_table(tmp_path)
        if row.hparams["kind"].string_value == "setting"
    }
    losses = np.reshape([loss_of(result.net(member), X, Y) for member in range(6)], (2, 3))
    assert shown == pytest.approx(dict(zip(result.table["activation"][::3], np.median(losses, 1), strict=True)))


def test_histograms_take_any_values(tmp_path):
    cases = {"nan": [np.nan, 1, 2], "huge": [-1e300, 1e30, np.inf], "alike": [3e30, 3e30], "none": [np.nan]}
    with EventFile(tmp_path) as file:
        file.histograms(0, {tag: np.array(case) for tag, case in cases.items()})
    reader = events(tmp_path)
    assert {tag: reader.Histograms(tag)[0].histogram_value.num for tag in reader.Tags()["histograms"]} == {
        "nan": 2,
        "huge": 2,
        "alike": 2,
    }


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")  # in the writer's own thread
def test_a_full_disk_does_not_kill_the_run(tmp_path, monkeypatch):
    room = iter(range(30))

    def full(*_):
        if next(room, None) is None:
            raise OSError("No space left on device")

    monkeypatch.setattr("tensorboard.summary.writer.record_writer.RecordWriter.write", full)
    with pytest.warns(RuntimeWarning, match="No space left"):
        assert rp.train(mlp(SIZES), X, Y, epochs=20, log_dir=tmp_path).status == "finished"


def test_a_sweep_logs_a_few_runs(tmp_path, monkeypatch):
    monkeypatch.setattr("retroprop.training.sweeps.grid._MOST_CURVES", 100)
    result = rp.sweep([2, 2, 1], X, Y, seeds=range(20), lr=np.linspace(0.1, 3, 100), epochs=50, log_dir=tmp_path)
    assert len(list(result.log_dir.iterdir())) == 1 + 48 + 5
    best, reader = result.best(1).iloc[0], events(result.log_dir / "best-1")
    assert values(reader, "loss")[50] == pytest.approx(best["loss"])
    assert hyperparameters(reader).items() >= {"lr": best["lr"], "seed": best["seed"]}.items()
    low, middle, high = (
        values(events(result.log_dir / "all"), f"running_loss_band/{share}%")[50] for share in (10, 50, 90)
    )
    assert low < middle < high
