"""The losses of one example, from their definitions, in 150-digit arithmetic."""

import mpmath
import numpy as np

mp = mpmath.mp.clone()
mp.dps = 150
STEP = mp.mpf(10) ** -30


def numbers(array):
    return [mp.mpf(float(value)) for value in np.ravel(array)]


def gradient(function, point):
    """Central differences, whose error is far below float64's."""

    def moved(i, step):
        return function([x + step * (i == j) for j, x in enumerate(point)])

    return [(moved(i, STEP) - moved(i, -STEP)) / (2 * STEP) for i in range(len(point))]


def hessian(function, point):
    return [gradient(lambda x, i=i: gradient(function, x)[i], point) for i in range(len(point))]


def floats(values):
    return np.array(values, dtype=object).astype(np.float64)


def log_softmax(z):
    top = max(z)
    log_total = mp.log(mp.fsum(mp.exp(x - top) for x in z))
    return [x - top - log_total for x in z], top + log_total


def cross_entropy(x, targets, *, class_weights=None, label_smoothing=0, z_loss=0, softcap=None):
    live = [i for i in range(len(x)) if x[i] != -mp.inf]
    z = [x[i] if softcap is None else softcap * mp.tanh(x[i] / softcap) for i in live]
    log_p, logsumexp = log_softmax(z)
    weights = [1 if class_weights is None else class_weights[i] for i in live]
    targets = [targets[i] for i in live]
    smoothed = [
        t * (1 - mp.mpf(label_smoothing)) + mp.mpf(label_smoothing) / len(live) for t in targets
    ]
    weight = 1 if class_weights is None else mp.fdot(weights, targets)
    terms = (w * t * lp for w, t, lp in zip(weights, smoothed, log_p, strict=True))
    return z_loss * logsumexp**2 * weight - mp.fsum(terms)


def focal(x, label, gamma):
    log_p = log_softmax(x)[0][label]
    return -((-mp.expm1(log_p)) ** gamma) * log_p


def kl(x, target, temperature=1):
    log_p, log_q = (log_softmax([v / temperature for v in z])[0] for z in (x, target))
    return mp.fsum(mp.exp(q) * (q - p) for p, q in zip(log_p, log_q, strict=True) if q != -mp.inf)


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def binary(x, t, pos_weight=1, label_smoothing=0):
    t = t * (1 - mp.mpf(label_smoothing)) + mp.mpf(label_smoothing) / 2
    return pos_weight * t * mp.log1p(mp.exp(-x)) + (1 - t) * mp.log1p(mp.exp(x))


def binary_focal(x, t, gamma, alpha=None):
    balance = 1 if alpha is None else alpha * t + (1 - alpha) * (1 - t)
    return balance * (t * sigmoid(-x) + (1 - t) * sigmoid(x)) ** gamma * binary(x, t)


def dice(x, labels, smooth):
    """`x` holds one pixel's channels after another's."""
    channels = len(x) // len(labels)
    if channels == 1:
        predicted, classes = [{1: sigmoid(v)} for v in x], [1]
    else:
        pixels = [x[i : i + channels] for i in range(0, len(x), channels)]
        predicted, classes = (
            [[mp.exp(v) for v in log_softmax(z)[0]] for z in pixels],
            range(channels),
        )

    def score(c):
        overlap = mp.fsum(p[c] for p, label in zip(predicted, labels, strict=True) if label == c)
        return (2 * overlap + smooth) / (
            mp.fsum(p[c] for p in predicted) + labels.count(c) + smooth
        )

    return 1 - mp.fsum(map(score, classes)) / len(classes)
