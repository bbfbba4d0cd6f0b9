"""What a user would script in place of each command. It imports only the peer, since start-up counts."""

import sys


def fit(table, model):
    import joblib
    import pandas as pd
    from sklearn.compose import make_column_selector, make_column_transformer
    from sklearn.model_selection import train_test_split
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    frame = pd.read_csv(table)
    y = frame.pop("y") == "yes"
    x, test_x, y, test_y = train_test_split(frame, y, test_size=min(len(y) // 5, 10_000), random_state=0)
    numbers = make_column_selector(dtype_include="number")
    columns = make_column_transformer((StandardScaler(), numbers), remainder=OneHotEncoder(sparse_output=False))
    pipeline = make_pipeline(columns, MLPClassifier((64, 64), early_stopping=True, random_state=0)).fit(x, y)
    print(pipeline.score(test_x, test_y))
    joblib.dump(pipeline, model)


def predict(model, table):
    import joblib
    import numpy as np
    import pandas as pd

    answers = np.where(joblib.load(model).predict(pd.read_csv(table)), "yes", "no")
    pd.DataFrame({"prediction": answers}).to_csv(sys.stdout, index=False)


def sweep(seeds, epochs):
    """XOR on 2-4-4-1, at a rate of 2."""
    import jax
    import jax.numpy as jnp

    x, y = jnp.array([[1.0, 1], [1, 0], [0, 1], [0, 0]]), jnp.array([[0.0], [1], [1], [0]])
    shapes = [(2, 4), (4,), (4, 4), (4,), (4, 1), (1,)]

    def loss(parameters, a, targets):
        for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
            a = jax.nn.sigmoid(a @ weight + bias)
        return 0.5 * jnp.sum((a - targets) ** 2)

    def step(parameters, row):
        return [w - 2 * g for w, g in zip(parameters, jax.grad(loss)(parameters, *row), strict=True)], None

    def train(key):
        start = list(map(jax.random.uniform, jax.random.split(key, len(shapes)), shapes))
        return loss(jax.lax.fori_loop(0, int(epochs), lambda _, p: jax.lax.scan(step, p, (x, y))[0], start), x, y) / 4

    print(jnp.median(jax.jit(jax.vmap(train))(jax.random.split(jax.random.key(0), int(seeds)))))


if __name__ == "__main__":
    {"fit": fit, "predict": predict, "sweep": sweep}[sys.argv[1]](*sys.argv[2:])
