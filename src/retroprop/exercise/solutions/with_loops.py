import math

STYLE = "loops"  # tells retroprop to pass plain lists

Weights = dict[int, list[list[float]]]
ByLayer = dict[int, list[float]]
Rows = list[list[float]]


def f(s: float) -> float:
    """The sigmoid."""
    return 1 / (1 + math.exp(-s))


def slope(a: float) -> float:
    # Part 1. Return the sigmoid's slope f′(s), given its output a = f(s).
    return a * (1 - a)
    # End of the answer.


def forward(w: Weights, u: ByLayer, row: list[float]) -> ByLayer:
    """Every layer's outputs for one row: a_i^(k) = f(u_i^(k) + Σ_j a_j^(k−1) · w_{j,i}^(k−1))."""
    a = {1: row}
    for k in u:
        a[k] = []
        for i in range(len(u[k])):
            s = u[k][i]
            for j in range(len(a[k - 1])):
                s += a[k - 1][j] * w[k - 1][j][i]
            a[k].append(f(s))
    return a


def learn(w: Weights, u: ByLayer, x: Rows, t: Rows, alpha: float) -> tuple[Weights, ByLayer]:
    """One step of gradient descent on the rows x and their targets t."""
    L = len(w) + 1
    n = {1: len(x[0])} | {k: len(u[k]) for k in u}  # n[k] is the size of layer k
    dw = {k: [[0.0] * n[k + 1] for j in range(n[k])] for k in w}  # for ∂E/∂w
    du = {k: [0.0] * n[k] for k in u}  # for ∂E/∂u

    for row, target in zip(x, t, strict=True):
        a = forward(w, u, row)
        delta = {k: [0.0] * n[k] for k in u}

        # Part 2. The output layer: δ_i^(L) = (a_i^(L) − t_i) · f′(s_i^(L)).
        for i in range(n[L]):
            delta[L][i] = (a[L][i] - target[i]) * slope(a[L][i])
        # End of the answer.

        # Part 3. The hidden layers, from k = L − 1 down to 2:
        # δ_j^(k) = (Σ_i w_{j,i}^(k) · δ_i^(k+1)) · f′(s_j^(k)).
        for k in range(L - 1, 1, -1):
            for j in range(n[k]):
                error = 0.0
                for i in range(n[k + 1]):
                    error += w[k][j][i] * delta[k + 1][i]
                delta[k][j] = error * slope(a[k][j])
        # End of the answer.

        # Part 4. Add this row's share to dw and du, which must end as the mean over the rows:
        # ∂E/∂w_{j,i}^(k) = a_j^(k) · δ_i^(k+1), and ∂E/∂u_i^(k) = δ_i^(k).
        for k in w:
            for i in range(n[k + 1]):
                du[k + 1][i] += delta[k + 1][i] / len(x)
                for j in range(n[k]):
                    dw[k][j][i] += a[k][j] * delta[k + 1][i] / len(x)
        # End of the answer.

    # Part 5. Move each weight and threshold against its slope, at the rate alpha. Then return w and u.
    for k in w:
        for i in range(n[k + 1]):
            u[k + 1][i] -= alpha * du[k + 1][i]
            for j in range(n[k]):
                w[k][j][i] -= alpha * dw[k][j][i]
    return w, u
    # End of the answer.
