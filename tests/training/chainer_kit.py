"""Small Chainer models, and the plain one-process loop that training is held to."""

from functools import partial

import numpy as np

from gpujobs.kernels import chainer

F, L = chainer.functions, chainer.links
NAME, IGNORED = "chainer", -1
cross_entropy, squared_error, total = F.softmax_cross_entropy, F.mean_squared_error, F.sum


def net(seed=0, dtype="float64", batch_norm=False, dropout=False, hidden=8, lazy=False):
    np.random.seed(seed)
    with chainer.using_config("dtype", np.dtype(dtype)):
        layers = [L.Linear(None if lazy else 5, hidden), *[L.BatchNormalization(hidden)] * batch_norm, F.tanh]
        return chainer.Sequential(*layers, *[partial(F.dropout, ratio=0.3)] * dropout, L.Linear(hidden, 3))


def convolutional(seed=0):
    np.random.seed(seed)
    first, last = L.Convolution2D(1, 4, 3, pad=1), L.Convolution2D(4, 2, 1)
    return chainer.Sequential(first, L.BatchNormalization(4), F.relu, last)


class Heads(chainer.Chain):
    """`rare` serves the samples whose first value is above 10, and `never` none."""

    def __init__(self):
        super().__init__()
        np.random.seed(0)
        with self.init_scope(), chainer.using_config("dtype", np.dtype("float64")):
            self.common, self.rare, self.never = (L.Linear(5, 3) for _ in range(3))

    def forward(self, x):
        chosen = (x[:, :1] > 10).astype(x.dtype)
        return self.common(x) + self.rare(x) * chosen if chosen.any() else self.common(x)


class Sum(chainer.ChainList):
    def __init__(self, links):
        super().__init__(*links)

    def forward(self, *inputs):
        return self[0](sum(inputs))


def generator_state():
    """Chainer draws from NumPy's."""


def updates(optimizer):
    return optimizer.t


def sgd(model, rate=0.1, momentum=0.0):
    optimizers = chainer.optimizers
    return (optimizers.MomentumSGD(rate, momentum) if momentum else optimizers.SGD(rate)).setup(model)


def adam(model, rate=0.01, decay=0.0):
    return chainer.optimizers.AdamW(rate, weight_decay_rate=decay * rate).setup(model)


def set_rate(optimizer, rate):
    optimizer.lr = rate


def weighted(weights):
    return partial(cross_entropy, class_weight=weights)


def weighted_lambda(weights):
    return lambda output, target: cross_entropy(output, target, class_weight=weights)


def l1(model):
    return 0.01 * sum(F.sum(abs(p)) for _, p in sorted(model.namedparams(), key=lambda item: item[0]))


def error_rate(output, target):
    return (output.argmax(1) != target).mean()


def weights(model):
    (serializer := chainer.serializers.DictionarySerializer()).save(model)
    return {name: np.array(value) for name, value in serializer.target.items()}


def load(model, arrays):
    chainer.serializers.NpzDeserializer(arrays).load(model)


def parameters(model):
    return [p.array for p in model.params()]


def running_means(model):
    return model[1].avg_mean


def step(model, optimizer, x, y, loss=cross_entropy, penalty=None, clip_norm=None):
    model.cleargrads()
    value = loss(model(x), y)
    (value + penalty(model) if penalty else value).backward()
    if clip_norm:
        chainer.optimizer_hooks.GradientClipping(clip_norm)(optimizer)
    optimizer.update()
    return float(value.array)


def predict(model, x):
    with chainer.using_config("train", False):
        return model(np.asarray(x)).array
