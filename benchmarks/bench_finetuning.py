"""A fine-tuning step of all-MiniLM-L6-v2 on two processes, beside accelerate. `make bench-hub` installs that.

Both get the same batches of mixed lengths, AdamW, dropout and one thread for each process. Each of
accelerate's processes pads its own half, as it usually does. The time is that of the steps after a warm-up.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Row, alternate, speedup

NAME = "sentence-transformers/all-MiniLM-L6-v2"
BATCH, WARM_UP, STEPS, PROCESSES = 16, 4, 16, 2


def _model(kind: str) -> Any:
    import torch
    from transformers import AutoModelForSequenceClassification

    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2)
    if kind == "LoRA":
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", target_modules=["query", "value"]))
    return model.train()


def _loader(batch: int) -> Any:
    from torch.utils.data import DataLoader
    from transformers import AutoTokenizer, DataCollatorWithPadding

    rng = np.random.default_rng(0)
    lengths = rng.lognormal(3.3, 0.6, BATCH * (WARM_UP + STEPS)).clip(4, 128).astype(int)
    rows = [{"input_ids": rng.integers(1000, 30000, n).tolist(), "label": int(n % 2)} for n in lengths]
    return DataLoader(rows, batch, collate_fn=DataCollatorWithPadding(AutoTokenizer.from_pretrained(NAME)))


def _with_gpujobs(kind: str) -> list[float]:
    import torch

    import gpujobs

    model, ends = _model(kind), []
    gpujobs.train_multi(
        _loader(BATCH),
        ["cpu"] * PROCESSES,
        1,
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), 2e-5, fused=True),
        threads=1,
        on_step=lambda record: ends.append(time.perf_counter()),
    )
    return ends


def _with_accelerate(kind: str) -> list[float]:
    import torch
    from accelerate import Accelerator

    accelerator, model, ends = Accelerator(cpu=True), _model(kind), []
    assert accelerator.num_processes == PROCESSES and torch.get_num_threads() == 1
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5, fused=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, _loader(BATCH // PROCESSES))
    for batch in loader:
        optimizer.zero_grad()
        accelerator.backward(model(**batch).loss)
        optimizer.step()
        ends.append(time.perf_counter())
    accelerator.end_training()
    return ends if accelerator.is_main_process else []


def _step_time(who: str, kind: str) -> float:
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        str(PROCESSES),
        "--local-addr",
        "127.0.0.1",
    ]
    launcher += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "seconds")
        command = [sys.executable, *launcher * (who == "accelerate"), "-m", __name__, who, kind, str(result)]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return float(result.read_text())


def step(kind: str, rounds: int) -> Iterator[Row]:
    workload = f"a step of all-MiniLM-L6-v2, {kind}, {BATCH} texts on {PROCESSES} processes"
    if not all(map(find_spec, ("accelerate", "peft", "transformers"))):
        yield Row(workload, "", "make bench-hub installs accelerate", "1×", None)
        return
    contenders = {who: partial(_step_time, who, kind) for who in ("accelerate", "gpujobs")}
    yield speedup(workload, alternate(contenders, rounds), "accelerate", 1)


BENCHMARKS = {"full": partial(step, "all weights"), "lora": partial(step, "LoRA")}

if __name__ == "__main__":
    who, kind, path = sys.argv[1:]
    if ends := {"gpujobs": _with_gpujobs, "accelerate": _with_accelerate}[who](kind):
        Path(path).write_text(str(statistics.fmean(np.diff(ends[WARM_UP - 1 :]))))
