"""Training steps beside PyTorch's DistributedDataParallel, a slow device, and memory over a long run."""

import io
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext, redirect_stderr
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import gpujobs
from benchmarks.gpu_models import resnet
from benchmarks.harness import REHEARSAL, Row, alternate, figures, speedup
from gpujobs.devices import thread_share
from gpujobs.devices.gpus import visible_gpus
from gpujobs.devices.limits import usable_cores
from gpujobs.kernels.frameworks.pytorch import cpu_linear
from gpujobs.loaders import ArrayLoader

WORKERS = 2
DEVICES = ["cpu"] * WORKERS
STEPS = 20
"""Timed, after as many to warm up."""


def mlp():
    return nn.Sequential(
        nn.Linear(784, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 10)
    )


def convolutions():
    return nn.Sequential(
        *(
            nn.Conv3d(1, 16, 3),
            nn.ReLU(),
            nn.Conv3d(16, 32, 3, 2),
            nn.ReLU(),
            nn.Conv3d(32, 32, 3, 2),
            nn.ReLU(),
        ),
        *(nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(32, 10)),
    )


def noise(shape):
    rng = np.random.default_rng(0)
    return [(rng.standard_normal(shape, np.float32), rng.integers(0, 10, shape[0])) for _ in range(STEPS)]


def our_step(build, shape, **options):
    history = gpujobs.train_multi(noise(shape), DEVICES, 2, model=build(), progress=False, **options)
    return history["seconds"][-1] / STEPS


def plain_loop(model, batches):
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for _ in range(2):
        start = time.perf_counter()
        for x, y in batches:
            optimizer.zero_grad()
            F.cross_entropy(model(torch.from_numpy(x)), torch.from_numpy(y)).backward()
            optimizer.step()
    return (time.perf_counter() - start) / STEPS


def torch_rank(rank, ranks, folder, build, shape):
    torch.set_num_threads(thread_share(ranks))
    model = build()
    if ranks > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=ranks)
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, static_graph=True)
    own = [tuple(gpujobs.groupby(part, ranks)[rank] for part in batch) for batch in noise(shape)]
    Path(folder, str(rank)).write_text(repr(plain_loop(model, own)))
    if ranks > 1:
        dist.destroy_process_group()


def torch_step(ranks, build, shape):
    multiprocessing.set_forkserver_preload([__name__, "torch._dynamo"])
    with tempfile.TemporaryDirectory() as folder:
        arguments = (ranks, folder, build, shape)
        torch.multiprocessing.start_processes(torch_rank, arguments, ranks, start_method="forkserver")
        return float(Path(folder, "0").read_text())


def rerouted(build):
    cpu_linear.reroute(model := build())
    return model


def steps(workload, build, shape, target, rounds):
    contenders = {
        "gpujobs": partial(our_step, build, shape),
        "DDP": partial(torch_step, WORKERS, build, shape),
        f"one process with {usable_cores()} threads": partial(torch_step, 1, build, shape),
    }
    if build is mlp and cpu_linear.pays_here():  # shows how much of the gain is the exchange's
        contenders["DDP with our dense kernels"] = partial(
            torch_step, WORKERS, partial(rerouted, build), shape
        )
    yield speedup(workload, alternate(contenders, rounds), "DDP", target)


def tiny():
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 10))


def loader_of(shape, steps):
    rng, samples = np.random.default_rng(0), shape[0] * steps
    x = np.concatenate([rng.standard_normal(shape, np.float32)] * steps)  # 4 GB of noise would take long
    return ArrayLoader(x, rng.integers(0, 10, samples), minibatch=shape[0])


def step_on_one_device(device, threads, build, shape, steps, precision):
    options = {"model": build(), "threads": threads, "precision": precision, "progress": False}
    return gpujobs.train_multi(loader_of(shape, steps), [device], 2, **options)["seconds"][-1] / steps


def tuned_loop(device, threads, build, shape, steps, precision):
    """Its batches lie ready, in pinned memory for a GPU, and it reads the loss only after the epoch."""
    torch.set_num_threads(threads)
    device = "cpu" if device == "cpu" else "cuda"
    batches = [[torch.tensor(part) for part in batch] for batch in loader_of(shape, steps).get(0)]
    batches = [[part.pin_memory() if device == "cuda" else part for part in batch] for batch in batches]
    model = build().to(device)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    precise = partial(torch.autocast, device, torch.bfloat16) if precision == "bf16" else nullcontext
    for _ in range(2):
        start = time.perf_counter()
        for x, y in batches:
            optimizer.zero_grad()
            with precise():
                loss = F.cross_entropy(
                    model(x.to(device, non_blocking=True)), y.to(device, non_blocking=True)
                )
            loss.backward()
            optimizer.step()
        loss.item()
    return (time.perf_counter() - start) / steps


def beside_a_loop(rounds, *workload):
    def plain():  # in a process that ends, and so leaves the GPU free
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(tuned_loop, *workload).result()

    return alternate({"gpujobs": partial(step_on_one_device, *workload), "a plain loop": plain}, rounds)


def overhead(rounds):
    seconds = beside_a_loop(rounds, "cpu", 1, tiny, (32, 16), 2000, "fp32")
    more = (seconds["gpujobs"] - seconds["a plain loop"]) * 1000
    workload = "a step of an MLP 16-32-10, batch 32, one CPU worker"
    yield Row(workload, figures(seconds), f"{more:.2f} ms more", "under 0.5 ms", more < 0.5)


def gpu(rounds):
    shape, steps = ((4, 3, 32, 32), 1) if REHEARSAL else ((128, 3, 224, 224), 50)
    workload, target = f"a step of ResNet-50, batch {shape[0]}, bf16, one GPU", "within 3%"
    if not visible_gpus():
        yield Row(workload, "", "no GPU is visible", target, None)
        return
    seconds = beside_a_loop(rounds, 0, thread_share(1), resnet, shape, steps, "bf16")
    more = seconds["gpujobs"] / seconds["a plain loop"] - 1
    yield Row(workload, figures(seconds), f"{more:+.1%}", target, None if REHEARSAL else more <= 0.03)


class Delay(torch.autograd.Function):
    """Placed before a network, its backward pass comes last, and sleeps for three times the pass's length."""

    @staticmethod
    def forward(context, weight):
        context.began = time.perf_counter()
        return weight * 0

    @staticmethod
    def backward(context, gradient):
        time.sleep(3 * (time.perf_counter() - context.began))
        return gradient * 0


class SlowOnDeviceOne(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.anchor = convolutions(), nn.Parameter(torch.zeros(()))

    def forward(self, x):
        delay = Delay.apply(self.anchor) if gpujobs.current_device().id == 1 else 0
        return self.net(x) + delay


def stripes(count):
    """Noisy volumes, whose class is the axis along which they are striped."""
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 3, count)
    waves = np.sin(np.indices((16,) * 3)[labels] + rng.uniform(0, 7, (count, 1, 1, 1)))
    return (waves + rng.standard_normal(waves.shape)).astype(np.float32)[:, None], labels


def slow_device(rounds):
    x, y = stripes(1856)
    loader, held_out = ArrayLoader(x[256:], y[256:], minibatch=32), [(x[:256], y[:256])]
    metrics = {"accuracy": lambda output, target: (output.argmax(1) == target).float().mean()}
    last = {}

    def rate(strategy):
        torch.manual_seed(0)
        options = {"strategy": strategy, "validate": held_out, "metrics": metrics, "progress": False}
        last[strategy] = gpujobs.train_multi(loader, [0, 1], 2, model=SlowOnDeviceOne(), **options).records[
            -1
        ]
        return last[strategy]["samples_per_second"]

    # CPU workers that have numbers: the delay needs a device that computes as it is called.
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""), redirect_stderr(io.StringIO()):
        rates = alternate({name: partial(rate, name) for name in ("async", "sync")}, rounds)
    ratio, learnt = rates["async"] / rates["sync"], last["async"]["val_accuracy"] > 0.95
    each = [f"{n} {rates[n]:,.0f} samples/s, accuracy {last[n]['val_accuracy']:.2f}" for n in rates]
    yield Row(
        "async, one of two devices four times slower",
        "; ".join([*each, f"staleness at most {last['async']['max_staleness']}"]),
        f"{ratio:.2f}× sync",
        "1.5×, and it converges",
        ratio >= 1.5 and learnt,
    )


def held_megabytes():
    """Anonymous and shared memory of this process and its descendants, with shared pages counted once."""
    total, own = 0, psutil.Process()
    for process in (own, *own.children(recursive=True)):
        if process.status() != psutil.STATUS_ZOMBIE:
            lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
            total += sum(int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem")))
    return total / 1024


def memory(rounds):
    rng = np.random.default_rng(0)
    loader = ArrayLoader(
        rng.standard_normal((32_000, 256), np.float32), rng.integers(0, 10, 32_000), minibatch=64
    )
    model = nn.Sequential(nn.Linear(256, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(), nn.Linear(64, 10))
    held = []
    with tempfile.TemporaryDirectory() as folder:
        options = {"run_dir": folder, "on_epoch": lambda _: held.append(held_megabytes()), "progress": False}
        gpujobs.train_multi(loader, DEVICES, 20, model=model, microbatch=32, **options)
    growth = held[-1] - held[1]
    both = f"{held[1]:.1f} MB after 1,000 steps, {held[-1]:.1f} MB after 10,000"
    yield Row(
        "memory of all processes in training", both, f"{growth:+.1f} MB", "flat", growth < 0.01 * held[1]
    )


BENCHMARKS = {
    "mlp": partial(steps, "MLP 784-2048-2048-10, batch 128, Adam, per step", mlp, (128, 784), 1.4),
    "convolutions": partial(
        steps, "three 3-D convolutions on 24³, batch 32, per step", convolutions, (32, 1, 24, 24, 24), 1
    ),
    "overhead": overhead,
    "gpu": gpu,
    "slow_device": slow_device,
    "memory": memory,
}
