"""`predict` and `partial_fit`, beside scikit-learn's for an equal net."""

import warnings
from functools import partial

import numpy as np
import pandas as pd

from experiments.benchmarks.calls import twins
from experiments.benchmarks.race import Table, ratio


def calls_on(x, y):
    one, label, many, labels = x[:1], y[:1], x[:1000], y[:1000]
    return {
        "predict, one row": lambda model: model.predict(one),
        f"predict, {len(x):,} rows": lambda model: model.predict(x),
        "partial_fit, 1,000 rows": lambda model: model.partial_fit(many, labels),
        "partial_fit, one row": lambda model: model.partial_fit(one, label),
    }


def serving(options):
    table = Table("One 20-64-64 net, in µs a call", "estimator", "rows in", "call", "retroprop", "scikit-learn", "lead")
    numbers = np.random.default_rng(options.seed).normal(size=(2000 if options.quick else 100_000, 20))
    product = numbers[:, 0] * numbers[:, 1]
    for kind, y in (("Regressor", product), ("Classifier", product > 0)):
        for form, x in (("an array", numbers), ("a frame", pd.DataFrame(numbers).add_prefix("x"))):
            models = twins(kind, epochs=20, batch_size=64)
            with warnings.catch_warnings(action="ignore"):  # scikit-learn's, that 20 epochs are few
                for model in models.values():
                    assert model.fit(x[:5000], y[:5000]).score(x, y) > 0.7
            models["theirs"].set_params(batch_size="auto")  # or it warns
            for name, call in calls_on(x, y).items():
                ours, theirs = options.timer.per_call({k: partial(call, model) for k, model in models.items()}).values()
                table.row(kind, form, name, ours * 1e6, theirs * 1e6, ratio(theirs / ours, 2))
