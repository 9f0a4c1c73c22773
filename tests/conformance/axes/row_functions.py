"""Functions of rows that run in plain NumPy too, each with its signature. A row has two elements or more."""

import numpy as np

FUNCTIONS = {}


def over(signature):
    def register(function):
        FUNCTIONS[function.__name__] = function, signature
        return function

    return register


@over("(n)->(n)")
def softmax(x):
    e = np.exp(x - x.max())
    return e / e.sum()


@over("(n),(n)->()")
def cosine_distance(a, b):
    return 1 - np.dot(a, b) / (np.linalg.norm(a) * np.sqrt(b @ b))


@over("(n)->(n)")
def moving_average(x):
    y = np.empty_like(x)
    y[0] = x[0]
    for i in range(1, len(x)):
        y[i] = y[i - 1] + 0.25 * (x[i] - y[i - 1])
    return y


@over("(3),(3)->(3)")
def cross(a, b):
    c = np.zeros_like(a)
    for i in range(3):
        c[i] = a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2]
    return c


@over("(n)->(),(),(n)")
def standardise(x):
    mean, spread = x.mean(), x.std()
    return mean, np.var(x), (x - mean) / (spread + 1)


@over("(n)->(),(),(),()")
def extremes(x):
    return x.argmin(), np.argmax(x), x[x.argmax()] - np.min(x), np.prod(1 + x / 100)


@over("(m,n),(n)->(m)")
def matrix_by_vector(a, x):
    return a @ x


@over("(m,n),(n,p)->(m,p)")
def matrix_by_matrix(a, b):
    return np.dot(a, b)


@over("(n)->(),(),()")
def signs(x):
    return (x > 1).any(), np.all(x > -2), (x > 0).sum()


@over("(n)->(n)")
def unit_if_long(x):
    norm = np.linalg.norm(x)
    if norm > np.sqrt(len(x)):
        x = x / norm
    return x


@over("(n)->(n)")
def several_returns(x):
    if x[0] > 0.5:
        return x
    if x[-1] > 0:
        return np.zeros_like(x)
    return np.where(x > x[0], np.tanh(x), -x[::-1])


@over("(n)->(n)")
def in_place(x):
    y = x.copy()
    y[y < 0] = 0
    y += x[0]
    y *= y
    y[1:] -= x[:-1]
    return y


@over("(n)->(n)")
def trailing_mean(x):
    y = np.empty_like(x)
    for i in range(x.shape[0]):
        y[i] = x[max(0, i - 3) : i + 1].mean()
    return y


@over("(n)->(),()")
def slices(x):
    peak = x.argmax()
    return x[:peak].sum() - x[peak::2].sum() + x[-100_000:100_000].max(), np.abs(np.diff(x)).sum()


@over("(n)->(n),(n)")
def value_read_before_a_write(x):
    y = x.copy()
    doubled, alias = y * 2, y
    alias[0] = 100
    return doubled, y


@over("(n)->(n)")
def overlapping_assignment(x):
    y = x.copy()
    y[1:] = y[:-1]
    y += y[::-1]
    return y


@over("(n)->()")
def scratch_row(x):
    heights = np.zeros(len(x))
    for i in range(1, len(x)):
        heights[i] = max(heights[i - 1] + x[i], 0)
    return heights[::-1][: len(x) // 2 + 1].max()


@over("(n)->(n)")
def insertion_sort(x):
    y = x.copy()
    for i in range(1, min(len(y), 20)):
        j = i
        while j > 0 and y[j - 1] > y[j]:
            y[j - 1], y[j] = y[j], y[j - 1]
            j -= 1
    return y


@over("(n)->(n)")
def running_share(x):
    totals = np.cumsum(np.abs(x))
    return totals / totals[-1]


@over("(n),()->()")
def first_above(x, level):
    for i, value in enumerate(x):
        if value > level:
            return i
    return -1


@over("(n)->(n)")
def row_carried_by_a_loop(x):
    y = x * 0.5
    for _ in range(3):
        y = y[::-1] * 0.5 + x - y.mean()
    return y


@over("(m,n)->(m),(n),()")
def margins(a):
    return a.sum(axis=1), np.max(a, axis=0) - a[-1], a[:, 0].mean() + a[1, -1] + a.min()


@over("(m,n)->(m,n),(m)")
def centre_columns(a):
    return a - a.mean(axis=0), a.argmax(axis=-1)


@over("(m),(n)->(m,n)")
def outer_difference(a, b):
    out = np.zeros((len(a), len(b)), a.dtype)
    for i in range(len(a)):
        out[i] = a[i] - b
    return out


@over("(n)->(n)")
def stores_through_real_and_imag(x):
    z = x + 1j * x[::-1]
    parts = z.real
    z.imag[1:] = 0
    parts *= 2
    z[0] = 7
    y = x.copy()
    np.real(y)[1] = 3
    return np.abs(z) + parts + y.conj()


@over("(n)->()")
def smoothed_often(x):
    for _ in range(7):
        x = x * 0.5 + x[::-1] * 0.25
    return x.max()


@over("(n)->()")
def lengths_that_are_computed(x):
    lengths = int(len(x) * 0.5), min(len(x), 10**9), len(x) * 3 // 2, len(x) << 1
    total = x[0]
    for y in [np.zeros(n, x.dtype) for n in (*lengths, min(max(int(x[0]), 1), len(x)))]:
        y[-1] = x[1]
        total += y.sum() * len(y)
    return total


@over("(n)->()")
def commonest_level(x):
    counts = np.zeros(100, np.int64)
    for value in x:
        counts[min(int(abs(value) * 10), 99)] += 1
    return counts.argmax()
