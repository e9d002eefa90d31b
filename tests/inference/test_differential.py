"""Seeded random networks on odd sizes: gpujobs gives one plain pass, or says that it can't."""

import random

import numpy as np
import pytest

from gpujobs import InputError, Tiles, infer
from tests.inference.models import noise

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


class Level(nn.Module):
    """Down by a stride, through `inner`, and up again in one of the ways that U-Nets have."""

    def __init__(self, draw, rank, inner, way_up):
        super().__init__()
        conv, self.stride, self.way_up = getattr(nn, f"Conv{rank}d"), draw.choice([2, 2, 4]), way_up
        dilation = draw.choice([1, 1, 2, 3])
        self.first = conv(3, 3, 3, padding=dilation, dilation=dilation)
        pool = getattr(nn, f"{draw.choice(['Max', 'Avg'])}Pool{rank}d")(
            self.stride, ceil_mode=way_up == "crop"
        )
        self.down = draw.choice([pool, conv(3, 3, 3, self.stride, 1)]) if way_up == "crop" else pool
        self.inner, self.last = inner, conv(6, 3, 1)

    def forward(self, x):
        skip = self.first(x).tanh()
        low, size = self.inner(self.down(skip)), skip.shape[2:]
        up = (
            F.interpolate(low, size=size)
            if self.way_up == "resize"
            else F.interpolate(low, None, self.stride)
        )
        if self.way_up == "crop":
            up = up[:, :, *map(slice, size)]
        elif self.way_up == "pad":
            up = F.pad(
                up,
                [n for want, has in zip(size[::-1], up.shape[:1:-1], strict=True) for n in (0, want - has)],
            )
        return self.last(torch.cat([skip, up], 1))


def network(seed, rank, way_up):
    draw, conv = random.Random(seed), getattr(nn, f"Conv{rank}d")
    torch.manual_seed(seed)
    body = conv(3, 3, 3, padding=1)
    for _ in range(draw.randint(1, 4 - rank)):
        body = Level(draw, rank, body, way_up)
    return nn.Sequential(conv(1, 3, 1), body).eval()


def one_pass(net, volume):
    with torch.no_grad():
        return net(torch.from_numpy(volume)[None, None])[0].numpy()


@pytest.mark.parametrize("seed", range(12))
def test_tiles_equal_one_pass_or_say_why_not(seed, capfd):
    draw, rank, way_up = random.Random(seed), 2 + (seed >= 9), ["crop", "pad", "resize"][seed % 3]
    net = network(seed, rank, way_up)
    volume = noise(*(2 * draw.randint(18, 70 if rank == 2 else 22) + 1 for _ in range(rank)), seed=seed)
    expected = one_pass(net, volume)
    np.testing.assert_allclose(infer(volume, net, ["cpu"]), expected, atol=1e-5)
    tiled = infer(volume, net, ["cpu"] * (1 + seed // 3 % 3), tiling=Tiles(size=32))
    if way_up == "resize":
        assert "differs from an unpadded one" in capfd.readouterr().err
    else:
        np.testing.assert_allclose(tiled, expected, atol=1e-5)
        assert not capfd.readouterr().err


@pytest.mark.parametrize(("strides", "halo"), [((3,), None), ((5,), None), ((2, 3, 3), None), ((5, 2), 40)])
def test_odd_strides_are_found_in_a_network_that_takes_any_size(strides, halo):
    torch.manual_seed(0)
    body = nn.Conv2d(3, 3, 3, padding=1)
    for stride in strides:
        body = Level(random.Random(0), 2, body, "crop")
        body.stride, body.down = stride, nn.MaxPool2d(stride, ceil_mode=True)
    net, volume = nn.Sequential(nn.Conv2d(1, 3, 1), body).eval(), noise(211, 197)
    tiled = infer(volume, net, ["cpu"], tiling=Tiles(halo, size=32))
    np.testing.assert_allclose(tiled, one_pass(net, volume), atol=1e-5)


def test_a_network_that_resizes_gets_one_tile_where_that_fits(capfd):
    net, volume = network(0, 2, "resize"), noise(801, 803)
    np.testing.assert_allclose(infer(volume, net, ["cpu"]), one_pass(net, volume), atol=1e-5)
    assert not capfd.readouterr().err


def test_a_network_that_pads_itself_on_both_sides_is_told_of(capfd):
    class Centred(nn.AvgPool2d):
        def forward(self, x):
            (top, left), (rows, columns) = (-n % 8 // 2 for n in x.shape[2:]), x.shape[2:]
            pooled = super().forward(F.pad(x, (left, -columns % 8 - left, top, -rows % 8 - top)))
            return F.interpolate(pooled, None, 8)[..., top : top + rows, left : left + columns]

    infer(noise(99, 91), Centred(8), ["cpu"], tiling=Tiles(size=32))
    assert "differs from an unpadded one" in capfd.readouterr().err


def test_a_dilation_that_jumps_over_the_probe_is_caught_at_a_seam():
    class Jumping(nn.Conv2d):
        def forward(self, x):
            return x + super().forward(x)

    net = Jumping(1, 1, 3, padding=300, dilation=300)
    with pytest.raises(InputError, match="looks further than probing showed"):
        infer(noise(700, 700), net, ["cpu"], tiling=Tiles(size=400))
