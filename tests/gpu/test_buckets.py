"""Gradients that are summed during the backward pass give a plain loop's result."""

import numpy as np
import pytest

from gpujobs import train_multi
from gpujobs.training import buckets

torch = pytest.importorskip("torch")
F = torch.nn.functional


def test_buckets_run_from_the_last_parameter_to_the_first():
    assert buckets.cut([1, 9, 2, 2, 1, 7], 4) == [range(5, 6), range(2, 5), range(1, 2), range(1)]


def _net(kind):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.rare, self.never, self.shared, self.last = (
                torch.nn.Linear(4, 4) for _ in range(5)
            )
            self.first.weight.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))

        def __setstate__(self, state):
            super().__setstate__(state)
            buckets.BUCKET_BYTES = 100  # in the worker

        def forward(self, x):
            h = self.first(x)
            if kind == "unused" and (chosen := x[:, :1] > 1).any():
                h = h + self.rare(h) * chosen
            for _ in range(2):
                if kind == "checkpointed":
                    h = torch.utils.checkpoint.checkpoint(self.shared, h, use_reentrant=True).tanh()
                else:
                    h = self.shared(h).tanh()
            if kind == "edited" and h.requires_grad:
                h.register_hook(self.halve)
            return self.last(self.shared(h))

        def halve(self, _):
            self.last.weight.grad /= 2

    torch.manual_seed(0)
    net = Net().double()
    if kind == "checkpointed":  # its bucket is the first to leave
        net._modules["shared"] = net._modules.pop("shared")
    return net


def _weighted(output, target, weight):
    return (F.cross_entropy(output, target, reduction="none") * weight).sum(), weight.sum()


def _masked(output, target):
    return (output.square().sum(1) * (target > 0)).sum() / (target > 0).sum()


def _of_the_batch(output, target):
    return F.cross_entropy(output, target) + output.mean(0).square().sum()


@pytest.mark.parametrize(
    ("kind", "loss"),
    [
        ("unused", _weighted),
        ("checkpointed", F.cross_entropy),
        ("edited", F.cross_entropy),
        ("plain", _masked),
        ("plain", _of_the_batch),
    ],
)
def test_the_result_is_a_plain_loops(gpus, kind, loss):
    rng = np.random.default_rng(0)
    # The batch of two leaves a rank without a piece.
    data = [(rng.standard_normal((n, 4)), (np.arange(n) + 1) % 4, rng.random(n)) for n in (9, 2, 7, 9)]
    data = [batch[: 2 + (loss is _weighted)] for batch in data]
    ours, plain = _net(kind), _net(kind)
    optimizers = [torch.optim.SGD(net.parameters(), 0.1, 0.9, weight_decay=0.1) for net in (ours, plain)]
    train_multi(data, gpus[:3], 1, model=ours, optimizer=optimizers[0], loss=loss, progress=False)
    for x, *targets in (map(torch.tensor, batch) for batch in data):
        optimizers[1].zero_grad()
        value = loss(plain(x), *targets)
        (value[0] / value[1] if isinstance(value, tuple) else value).backward()
        optimizers[1].step()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=0, atol=1e-12)


def test_a_bucket_leaves_before_the_backward_pass_has_ended(without_cupy):
    class Net(torch.nn.Sequential):
        def __setstate__(self, state):
            super().__setstate__(state)
            buckets.BUCKET_BYTES, group = 1, torch.distributed.ProcessGroupNCCL
            allreduce, sums = group.allreduce, vars(self).setdefault("sums", [])
            group.allreduce = lambda *args: sums.append(None) or allreduce(*args)

        def forward(self, x):
            before = len(self.sums)

            def check(_):
                assert len(self.sums) == before + 2

            (h := self[0](x)).register_hook(check)
            return self[1](h)

    net = Net(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    data = [(np.ones((4, 4)), np.arange(4))] * 2
    assert len(train_multi(data, [0, 1], 1, model=net, loss_on="pieces", progress=False).loss) == 1
