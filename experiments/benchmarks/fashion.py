"""The full-size case: Fashion-MNIST (Xiao, Rasul and Vollgraf 2017), from Debian's dataset-fashion-mnist."""

import gzip
from pathlib import Path

import numpy as np
import torch

import retroprop as rp
from experiments.benchmarks import peers
from experiments.benchmarks.race import Table, Task, ours, ratio, same_learning

FOLDER = Path("/usr/share/datasets/fashion-mnist")


def load(part):
    images, labels = (
        np.frombuffer(gzip.decompress((FOLDER / f"{part}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=offset)
        for name, offset in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return images.reshape(-1, 784) / np.float32(255), np.eye(10, dtype=np.float32)[labels]


def peak_gflops(timer):
    """The best of torch's and numpy's large matrix products, on all cores."""
    a = torch.rand(2048, 2048)
    seconds = timer.longer().per_call({"torch": lambda: a @ a, "numpy": lambda: a.numpy() @ a.numpy()})
    return 2 * 2048**3 / min(seconds.values()) / 1e9


def fashion(options):
    if not FOLDER.is_dir():
        return print("\nDebian's dataset-fashion-mnist is not installed, so its suite is left out.")
    (x, y), (test_x, test_y), peak = load("train"), load("t10k"), peak_gflops(options.timer)
    epochs, columns = 1 if options.quick else 30, ("retroprop", "JAX", "lead", "GFLOP/s", "of the peak")
    title = f"Fashion-MNIST, seconds an epoch; the matrix-product peak is {peak:.0f} GFLOP/s"
    table = Table(title, "net", *columns, f"test accuracy after {epochs} epochs")
    for sizes, batch, rule, lr in (([784, 30, 10], 10, "sgd", 1.0), ([784, 256, 10], 128, "adam", 0.001)):
        rows = 1280 if options.quick else len(x) // batch * batch
        task, sample = (Task(sizes, n, batch, rule, x=x[:n], y=y[:n]) for n in (rows, 1280))
        same_learning(sample, ours(sample), peers.jax_scan(sample))
        seconds = options.timer.per_epoch({"ours": ours(task), "JAX": peers.jax_scan(task)})
        net = rp.train(task.net(), task.x, task.y, epochs=epochs, batch_size=batch, optimizer=rule, lr=lr).net
        accuracy = (net(test_x).argmax(1).numpy() == test_y.argmax(1)).mean()
        rate, lead = task.flops_per_row * rows / seconds["ours"] / 1e9, ratio(seconds["JAX"] / seconds["ours"], 1.2)
        table.row(task.name, seconds["ours"], seconds["JAX"], lead, rate, f"{rate / peak:.0%}", f"{accuracy:.1%}")
