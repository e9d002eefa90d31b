"""Small PyTorch models, and the plain one-process loop that training is held to."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

NAME, IGNORED = "torch", -100
cross_entropy, squared_error = F.cross_entropy, F.mse_loss


def net(seed=0, dtype="float64", batch_norm=False, dropout=False, hidden=8, lazy=False):
    torch.manual_seed(seed)
    layers = [nn.LazyLinear(hidden) if lazy else nn.Linear(5, hidden)]
    layers += [nn.BatchNorm1d(hidden)] * batch_norm + [nn.Tanh()] + [nn.Dropout(0.3)] * dropout
    return nn.Sequential(*layers, nn.Linear(hidden, 3)).to(getattr(torch, dtype))


def convolutional(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 1))


class Heads(nn.Module):
    """`rare` serves the samples whose first value is above 10, and `never` none."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.common, self.rare, self.never = (nn.Linear(5, 3, dtype=torch.float64) for _ in range(3))

    def forward(self, x):
        chosen = x[:, :1] > 10
        return self.common(x) + self.rare(x) * chosen if chosen.any() else self.common(x)


class Sum(nn.ModuleList):
    def forward(self, *inputs):
        return self[0](sum(inputs))


def generator_state():
    return torch.get_rng_state().tolist()


def updates(optimizer):
    return next(iter(optimizer.state.values()))["step"]


def sgd(model, rate=0.1, momentum=0.0):
    return torch.optim.SGD(model.parameters(), rate, momentum)


def adam(model, rate=0.01, decay=0.0):
    return torch.optim.AdamW(model.parameters(), rate, weight_decay=decay)


def set_rate(optimizer, rate):
    optimizer.param_groups[0]["lr"] = rate


def weighted(weights):
    return nn.CrossEntropyLoss(torch.tensor(weights))


def weighted_lambda(weights):
    return lambda output, target: F.cross_entropy(output, target, weight=torch.tensor(weights))


def l1(model):
    return 0.01 * sum(p.abs().sum() for p in model.parameters())


def total(value):
    return value.sum()


def error_rate(output, target):
    return (output.argmax(1) != target).double().mean()


def weights(model):
    return {name: value.cpu().numpy().copy() for name, value in model.state_dict().items()}


def load(model, arrays):
    model.load_state_dict({name: torch.tensor(value) for name, value in arrays.items()})


def parameters(model):
    return [p.detach().numpy() for p in model.parameters()]


def running_means(model):
    return model[1].running_mean.numpy()


def step(model, optimizer, x, y, loss=F.cross_entropy, penalty=None, clip_norm=None):
    optimizer.zero_grad()
    value = loss(model(torch.tensor(x)), torch.tensor(y))
    (value + penalty(model) if penalty else value).backward()
    if clip_norm:
        nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
    optimizer.step()
    return value.item()


def predict(model, x):
    training = model.training
    output = model.eval()(torch.tensor(np.asarray(x))).detach().numpy()
    model.train(training)
    return output
