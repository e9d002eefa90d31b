import copy

import pytest

torch = pytest.importorskip("torch")

from gpujobs.kernels.frameworks.pytorch import muon, objectives  # noqa: E402


@pytest.mark.parametrize("shape", [(16, 27), (27, 16), (64, 1728), (1, 9)])
@pytest.mark.parametrize("scale", [1e-6, 1e3])
def test_singular_values_come_near_one_and_the_directions_stay(shape, scale):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    matrix = left * torch.logspace(0, -2, min(shape)) @ right * scale
    found = left.T @ muon.orthogonal(matrix) @ right.T
    assert 0.68 < found.diagonal().min() <= found.diagonal().max() < 1.21
    torch.testing.assert_close(found, found.diagonal().diag(), atol=0.01, rtol=0)


def test_a_gradient_of_low_rank_or_none_gives_a_bounded_step():
    torch.manual_seed(0)
    flat = torch.randn(320, 1) * torch.randn(8640)
    step = muon.orthogonal(flat)
    assert torch.linalg.eigvalsh(step @ step.T).max() < 1.21**2
    assert not muon.orthogonal(flat * 0).any()


def test_filters_move_as_in_pytorchs_muon_and_the_rest_as_in_its_adamw():
    torch.manual_seed(0)
    ours = torch.nn.ModuleDict({"hidden": torch.nn.Conv2d(2, 24, 2), "head": torch.nn.Conv2d(24, 3, 1)})
    theirs = copy.deepcopy(ours)
    theirs.hidden.weight = matrix = torch.nn.Parameter(theirs.hidden.weight.detach().flatten(1))
    optimizers = [
        muon.Muon(ours, 0.005),
        objectives.optimizer(torch.nn.ParameterList([theirs.hidden.bias, *theirs.head.parameters()]), 0.005),
        torch.optim.Muon([matrix], 0.02, weight_decay=0.2, momentum=0.9),
    ]
    pairs = list(zip(ours.parameters(), theirs.parameters(), strict=True))
    for _ in range(5):
        for own, other in pairs:
            own.grad = torch.randn_like(own)
            other.grad = own.grad.reshape(other.shape).clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours.hidden.weight.flatten(1), matrix, atol=2e-3, rtol=0)  # theirs is in bf16
    for own, other in pairs[1:]:
        torch.testing.assert_close(own, other)
