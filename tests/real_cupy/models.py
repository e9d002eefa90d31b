"""Models for NumPy and CuPy alike, in a module that a worker imports quickly."""


def three_classes(batch):
    out = batch.repeat(3, axis=1)
    out[:, 1] *= -1
    return out


def row(batch):
    return three_classes(batch).mean(axis=tuple(range(2, batch.ndim)))


def link(*middle):
    from gpujobs.kernels import chainer

    links = chainer.links
    first = links.Convolution3D(1, 4, 3, pad=1), links.BatchNormalization(4), chainer.functions.relu
    return chainer.Sequential(*first, *middle, links.Convolution3D(4, 3, 1))
