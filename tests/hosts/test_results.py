"""Each verb gives what it gives on one machine, and what crosses the network for it."""

import os
import socket
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import ndimage

from gpujobs import DevicePool, Windows, infer, label_objects, map_batches, task_parallel
from tests.hosts.network import SCHEDULER
from tests.slow_link import slow_link
from tests.support import command, wait_until

MB = 1 << 20


@contextmanager
def counting(*hosts):
    """Fills a list with each host's megabytes, received and sent."""
    before, counts = [host.traffic() for host in hosts], []
    yield counts
    counts += [np.subtract(host.traffic(), old) / MB for host, old in zip(hosts, before, strict=True)]


def meet(count=4):
    """Return once so many processes have come here."""
    Path(f"on-{socket.gethostname()}-{os.getpid()}").touch()
    wait_until(lambda: len([*Path().glob("on-*")]) >= count)
    return socket.gethostname()


def noise(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def blur(x):
    return ndimage.uniform_filter(x, (1, 1, 3, 3, 3))


def widen(rows):
    return np.repeat(rows, 256, axis=1)


def every_verb(cluster):
    where = {"cluster": cluster} if cluster else {"device_list": ["cpu"]}
    labels, table = label_objects(noise(40, 40, 40), threshold=0.7, block=16, **where)
    return [
        task_parallel(
            lambda a, n: a[n] + np.random.rand(), [(noise(MB), n) for n in range(9)], seed=1, **where
        ),
        infer(noise(40, 40, 40), blur, tiling=Windows(16), threads=1, **where),
        np.array(labels),
        np.array(table),
        map_batches(widen, noise(999, 4), **where),
        np.array(map_batches(widen, noise(999, 4), out="rows.npy", **where)),
    ]


@pytest.mark.parametrize("round_trip", [0, 0.2])
def test_every_verb_gives_the_local_result(network, round_trip):
    def over_the_link():
        with slow_link(SCHEDULER, round_trip) as address:
            return every_verb(address)

    for found, expected in zip(network.caller.call(over_the_link), every_verb(None), strict=True):
        assert_array_equal(found, expected, strict=True)


def test_commands_run_on_the_other_hosts_in_the_callers_directory(network):
    lines = [
        f"touch on-{n}; until [ $(ls on-* | wc -l) = 4 ]; do sleep 0.1; done; uname -n" for n in range(4)
    ]
    Path("jobs.txt").write_text("\n".join(lines))
    code, said = network.caller.gpujobs("run", "jobs.txt")
    assert code == 0, said
    assert (
        sorted(log.read_text() for log in Path("log").glob("*/logs/*")) == ["north\n"] * 2 + ["south\n"] * 2
    )


@pytest.mark.parametrize("way", ["argument", "submit", "closure", "setup", "many small arrays", "list"])
def test_what_is_large_crosses_once_for_each_host(network, way):
    def run():
        array = noise(8 * MB)
        parts = np.split(array, 512)

        def job(given, n, state):
            meet()
            values = state if given is None else given
            return float(np.concatenate(values)[n] if way == "list" else values[n])

        model = {"setup": lambda _: array, "many small arrays": lambda _: np.concatenate(parts)}
        with DevicePool(cluster=SCHEDULER, setup=model.get(way, str)) as pool:
            given = None if way in model else parts if way == "list" else array
            if way == "closure":
                return list(pool.map(lambda n: job(array, n, None), range(40)))
            if way == "submit":
                first = [pool.submit(job, given, n) for n in range(4)]
                return [each.result() for each in first] + [
                    pool.submit(job, given, n).result() for n in range(4, 40)
                ]
            return list(pool.map(job, [given] * 40, range(40)))

    with counting(network.caller, *network.hosts) as counts:
        assert network.caller.call(run) == noise(8 * MB)[:40].tolist()
    (_, sent), *hosts = counts
    assert 64 < sent < 72 and all(32 < received < 36 for received, _ in hosts)


@pytest.mark.parametrize("verb", ["infer", "objects", "map"])
def test_results_and_seams_do_not_pass_through_the_caller(network, verb):
    np.save("in.npy", noise(8192, 4) if verb == "map" else ndimage.gaussian_filter(noise(200, 200, 200), 2))
    Path("net.py").write_text(
        "import torch\ndef wide():\n    torch.manual_seed(0)\n    return torch.nn.Linear(4, 1024)\n"
        "def same():\n    torch.manual_seed(0)\n    return torch.nn.Conv3d(1, 1, 3, padding=1)\n"
    )
    options = {
        "infer": ["--model", "net.py:same", "--window", "64", "--overlap", "0.5", "--threads", "1"],
        "objects": ["--threshold", "0.52", "--block", "64"],
        "map": ["--model", "net.py:wide", "--threads", "1"],
    }[verb]
    with counting(network.caller) as counts:
        code, said = network.caller.gpujobs(verb, "in.npy", *options, "-o", "there.npy")
    assert code == 0, said
    assert command(verb, "in.npy", *options, "-o", "here.npy", "--devices", "cpu").returncode == 0
    assert Path("there.npy").read_bytes() == Path("here.npy").read_bytes()
    assert Path("there.npy").stat().st_size > 30 * MB and sum(counts[0]) < 3
    assert not [*Path().glob(".*"), *Path("log").glob("*/rows-*")]
