import numpy as np

STYLE = "numpy"  # tells retroprop to pass NumPy arrays

ByLayer = dict[int, np.ndarray]


def f(s: np.ndarray) -> np.ndarray:
    """The sigmoid."""
    return 1 / (1 + np.exp(-s))


def slope(a: np.ndarray) -> np.ndarray:
    # Part 1. Return the sigmoid's slope f′(s), given its output a = f(s).
    return a * (1 - a)
    # End of the answer.


def forward(w: ByLayer, u: ByLayer, x: np.ndarray) -> ByLayer:
    """Every layer's outputs for all the rows: a_i^(k) = f(u_i^(k) + Σ_j a_j^(k−1) · w_{j,i}^(k−1))."""
    a = {1: x}
    for k in u:
        a[k] = f(u[k] + a[k - 1] @ w[k - 1])
    return a


def learn(w: ByLayer, u: ByLayer, x: np.ndarray, t: np.ndarray, alpha: float) -> tuple[ByLayer, ByLayer]:
    """One step of gradient descent on the rows x and their targets t.

    With n_k neurons in layer k, w[k] has the shape (n_k, n_{k+1}), and u[k] has (n_k,).
    a[k] and delta[k] have (rows, n_k).
    """
    L = len(w) + 1
    a = forward(w, u, x)
    delta, dw, du = {}, {}, {}

    # Part 2. The output layer: δ_i^(L) = (a_i^(L) − t_i) · f′(s_i^(L)).
    delta[L] = (a[L] - t) * slope(a[L])
    # End of the answer.

    # Part 3. The hidden layers, from k = L − 1 down to 2:
    # δ_j^(k) = (Σ_i w_{j,i}^(k) · δ_i^(k+1)) · f′(s_j^(k)).
    for k in range(L - 1, 1, -1):
        delta[k] = (delta[k + 1] @ w[k].T) * slope(a[k])
    # End of the answer.

    # Part 4. The slopes dw and du, each as the mean over the rows:
    # ∂E/∂w_{j,i}^(k) = a_j^(k) · δ_i^(k+1), and ∂E/∂u_i^(k) = δ_i^(k).
    for k in w:
        dw[k] = a[k].T @ delta[k + 1] / len(x)
        du[k + 1] = delta[k + 1].sum(axis=0) / len(x)
    # End of the answer.

    # Part 5. Move each weight and threshold against its slope, at the rate alpha. Then return w and u.
    for k in w:
        w[k] = w[k] - alpha * dw[k]
        u[k + 1] = u[k + 1] - alpha * du[k + 1]
    return w, u
    # End of the answer.
