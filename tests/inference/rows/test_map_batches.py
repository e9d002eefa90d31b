"""`map_batches` against the loop that it replaces."""

import json
import os
import random
import threading
import tracemalloc
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from gpujobs import InputError, JobError, map_batches
from gpujobs.inference.rows.dispatch import growth
from gpujobs.inference.rows.task import Layout
from gpujobs.inference.rows.worker import Report
from tests.support import wait_until

TWO = ["cpu", "cpu"]
TEXTS = ["x" * random.Random(n).randrange(40) + str(n) for n in range(700)]


def lengths(batch):
    return np.array([len(text) for text in batch], np.int16)


def jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


class Squares:
    def __len__(self):
        return 70

    def __getitem__(self, index):
        return index * index, os.getpid()


def test_every_kind_of_rows_in_hand():
    import h5py
    import torch

    numbers = np.arange(210).reshape(70, 3)
    with h5py.File("a.h5", "w") as file:
        file["a"] = numbers
        for array in (numbers, np.asfortranarray(numbers), torch.tensor(numbers), file["a"]):
            assert_array_equal(map_batches(lambda x: x.sum(1), array, TWO), numbers.sum(1))
    for rows in (range(70), tuple(range(70)), iter(range(70)), pa.array(range(70))):
        assert map_batches(lambda batch: [*batch[:0], *batch], rows, TWO) == list(range(70))
    assert map_batches(list, pa.table({"a": [1, 2]}), TWO) == [{"a": 1}, {"a": 2}]
    squares, pids = zip(*map_batches(list, Squares(), TWO), strict=True)
    assert squares == tuple(n * n for n in range(70)) and os.getpid() not in pids


def test_a_data_set_that_cannot_travel_is_read_by_the_caller():
    (rows := Squares()).lock = threading.Lock()
    assert map_batches(list, rows, TWO)[9] == (81, os.getpid())


def test_a_generator_or_function_may_use_one_array_again_and_again():
    def rows(buffer):
        for buffer[0] in range(100):
            yield buffer

    def f(batch, state):
        state[: len(batch)] = np.concatenate(batch)
        return state[: len(batch)]

    assert_array_equal(map_batches(f, rows(np.zeros(1)), TWO, setup=lambda _: np.zeros(32)), range(100))


@pytest.mark.parametrize("out", ["x.npy", "x.parquet", "x.jsonl"])
def test_the_bytes_do_not_depend_on_the_devices_or_on_the_kind_of_source(out):
    def f(batch):
        return lengths(batch) / lengths(batch).sum()  # which shows the rows that share a batch

    def written(rows, devices):
        map_batches(f, rows, devices, sort_by=len, batch_size=4, out=out)
        return Path(out).read_bytes()

    assert written(TEXTS, ["cpu"]) == written(iter(TEXTS), ["cpu"] * 3)
    assert os.listdir() == [out]


def test_sorting_cuts_padding_and_keeps_the_order():
    def f(batch):
        return {"text": batch, "padded": np.full(len(batch), max(map(len, batch)))}

    plain, grouped = (map_batches(f, TEXTS, TWO, sort_by=key) for key in (None, len))
    assert grouped["text"] == plain["text"] == TEXTS
    assert grouped["padded"].sum() < 1.15 * lengths(TEXTS).sum() < 0.7 * plain["padded"].sum()


@pytest.mark.parametrize("seed", range(30))
def test_batches_hold_each_row_once_and_keep_their_limits(seed):
    rng = random.Random(seed)
    indices = sorted(rng.sample(range(100), rng.randrange(60)))
    sizes = {index: rng.randrange(30) for index in indices}
    layout = Layout.of(rng.randint(1, 9), True, rng.choice([None, 20, 90]))
    batches = layout.batches(indices, [*sizes.values()])
    assert sorted(index for batch in batches for index in batch) == indices
    for batch in batches:
        padded = len(batch) * max(sizes[index] for index in batch)
        assert len(batch) == 1 or (
            len(batch) <= layout.batch_size and padded <= (layout.batch_length or padded)
        )


def test_prepare_runs_while_the_function_works():
    def prepare(batch, state):
        state.append(batch[0])
        return batch[0], [-n for n in batch]

    def f(prepared, state):
        first, values = prepared
        wait_until(lambda: first == 15 or first + 1 in state)
        return values

    found = map_batches(
        f, range(16), ["cpu"], prepare=prepare, setup=lambda _: [], batch_size=1, sort_by=lambda _: 0
    )
    assert found == [-n for n in range(16)]


def test_jobs_grow_until_slow_preparing_has_something_to_overlap():
    assert growth(Report(nbytes=1), 2.0) == 1 and growth(Report(nbytes=1, lead=1.0), 2.0) == 4
    assert growth(Report(nbytes=1, lead=30.0), 60.0) < 1 and growth(Report(nbytes=1 << 30, lead=1.0), 2.0) < 1


def test_all_workers_build_the_same_model_and_a_seed_fixes_the_draws():
    def f(batch, state):
        return np.c_[np.full(len(batch), state), np.random.random(len(batch))]

    def run(devices, seed):
        return map_batches(f, range(300), devices, setup=lambda _: np.random.random(), seed=seed)

    free = run(TWO, None)
    assert len(set(free[:, 0])) == 1 and len(set(free[:, 1])) == 300 and (free != run(TWO, None)).any()
    assert_array_equal(run(TWO, 1), run(["cpu"], 1))


@dataclass
class Output:
    half: object
    flag: object
    name: object
    absent: object = None


def several(batch):
    import torch

    half = torch.tensor(batch, dtype=torch.float16, requires_grad=True)[:, None, None].expand(-1, 2, 3)
    return Output(half, np.array(batch) % 2 == 0, np.array([str(n) for n in batch]))


def test_outputs_keep_their_dtypes_everywhere():
    expected = {key: value for key, value in vars(several(list(range(130)))).items() if value is not None}
    expected["half"] = expected["half"].detach().numpy()
    for out in (None, "x.npy"):
        found = map_batches(several, range(130), TWO, out=out)
        for key, value in expected.items():
            assert_array_equal(found[key], value, strict=True)
    assert isinstance(found["name"], np.memmap) and sorted(os.listdir()) == [
        "x_flag.npy",
        "x_half.npy",
        "x_name.npy",
    ]
    table = pq.read_table(map_batches(several, range(130), TWO, out="x.parquet"))
    assert table.schema.types == [pa.list_(pa.list_(pa.float16())), pa.bool_(), pa.string()]
    assert table.to_pydict() == {key: value.tolist() for key, value in expected.items()}
    assert jsonl(map_batches(several, range(130), TWO, out="x.jsonl")) == table.to_pylist()


@pytest.mark.parametrize(
    "f", [lambda b: [np.ones((n % 3, 2), "f4") for n in b], lambda b: np.ones((len(b), b[0] % 3, 2))]
)
def test_ragged_outputs(f):
    expected = [np.asarray(row).tolist() for n in range(0, 80, 4) for row in f(list(range(n, n + 4)))]
    assert [row.tolist() for row in map_batches(f, range(80), TWO, batch_size=4)] == expected
    assert (
        pq.read_table(map_batches(f, range(80), TWO, batch_size=4, out="x.parquet"))["output"].to_pylist()
        == expected
    )
    Path("x.npy").write_text("older")
    with pytest.raises(InputError, match="can't hold rows of"):
        map_batches(f, range(80), TWO, batch_size=4, out="x.npy")
    assert sorted(os.listdir()) == ["x.npy", "x.parquet"] and Path("x.npy").read_text() == "older"


def test_later_rows_may_need_a_wider_type(monkeypatch):
    monkeypatch.setattr("gpujobs.inference.rows.table_results._ROW_GROUP_PIECES", 2)

    def f(batch):
        return {
            "n": [n if n < 30 else n / 8 for n in batch],
            "s": [None if n < 20 else "a" * n for n in batch],
        }

    options = {"device_list": TWO, "batch_size": 5}
    assert pq.read_table(map_batches(f, range(50), out="x.parquet", **options)).to_pydict() == f(range(50))
    assert map_batches(lambda b: f(b)["n"], range(50), out="x.npy", **options).tolist() == f(range(50))["n"]
    with pytest.raises(InputError, match="can't hold"):
        map_batches(lambda b: [n if n < 33 else "a" for n in b], range(50), out="x.npy", **options)


def test_kept_columns_are_the_inputs_whatever_the_function_does_to_its_rows():
    rows = [{"id": f"{n:03}", "text": text} for n, text in enumerate(TEXTS)]

    def f(batch):
        return [len(row.pop("text")) + len(row.pop("id")) for row in batch]

    path = map_batches(f, rows, TWO, keep="id", sort_by=lambda row: len(row["text"]), out="x.jsonl")
    assert jsonl(path) == [{"id": row["id"], "output": len(row["text"]) + 3} for row in rows]


@pytest.mark.parametrize("out", [None, "x.npy", "x.jsonl", "x.parquet"])
def test_no_rows(out):
    found = map_batches(lengths, [], ["cpu"], out=out, run_dir="run")
    assert len({"x.jsonl": jsonl, "x.parquet": pq.read_table}.get(out, list)(found)) == 0


def test_running_out_of_memory_halves_the_batch(capsys):
    def f(batch):
        if len(batch) > 5:
            raise RuntimeError("CUDA out of memory. Tried to allocate 2 GiB")
        return batch

    assert map_batches(f, range(100), TWO, prepare=lambda batch: [-n for n in batch]) == [
        -n for n in range(100)
    ]
    assert capsys.readouterr().err.count("was halved") == 1


def inverse(batch):
    return np.array([1 / n for n in batch], np.float32)


def test_the_first_bad_row_is_named_and_keeps_its_type():
    with pytest.raises(ZeroDivisionError, match="row 700 failed on worker") as caught:
        map_batches(inverse, [*[1] * 700, 0, *[1] * 200, 0], TWO, sort_by=abs, out="x.npy")
    assert caught.value.index == 700 and "inverse" in caught.value.traceback and not os.listdir()


@pytest.mark.parametrize("out", [None, "x.npy", "x.jsonl", "x.parquet"])
def test_on_request_it_goes_on_and_lists_bad_rows(out):
    rows, errors = [0, 0, 2, *[4] * 50, 0, 1, 0], []
    found = map_batches(inverse, rows, TWO, out=out, on_error=errors.append)
    assert [error.index for error in errors] == [0, 1, 53, 55]
    if out in (None, "x.npy"):
        assert_array_equal(found, np.array([1 / n if n else np.nan for n in rows], "f4"), strict=True)
    else:
        table = jsonl(found) if out == "x.jsonl" else pq.read_table(found).to_pylist()
        assert [(row.get("output"), bool(row.get("error"))) for row in table] == [
            ((n and 1 / n) or None, not n) for n in rows
        ]
    if out:
        assert [row["row"] for row in jsonl(f"{out}.errors.jsonl")] == [0, 1, 53, 55]
        map_batches(inverse, [1], TWO, out=out)
        assert os.listdir() == [out]


def test_many_bad_rows_on_end_take_no_memory():
    def f(batch):
        return np.repeat(inverse(batch)[:, None], 1 << 16, 1)

    tracemalloc.start()
    try:
        found = map_batches(f, [1] + [0] * 100, ["cpu"], out="x.npy", on_error="collect")
        assert tracemalloc.get_traced_memory()[1] < found.nbytes / 2 and np.isnan(found[1:]).all()
    finally:
        tracemalloc.stop()


def test_a_fault_that_is_no_rows_is_not_passed_over():
    with pytest.raises(JobError, match="whose halves work"):
        map_batches(np.stack, [np.ones(1), np.ones(2)], TWO, on_error="collect")
    with pytest.raises(ZeroDivisionError):
        map_batches(inverse, [0] * 5, TWO, on_error="collect")
    with pytest.raises(JobError, match=r"one of the 3 rows from row 0 on .* SIGKILL"):
        map_batches(lambda _: os.kill(os.getpid(), 9), range(3), ["cpu"], on_error="collect")


@pytest.mark.parametrize(
    ("f", "rows", "options", "words"),
    [
        (lambda b: b[1:], range(9), {"on_error": "collect"}, "8 rows for a batch of 9"),
        (lambda b: None, range(9), {}, "returned None"),
        (lambda b: np.mean(b), range(9), {}, "single number"),
        (lambda b: (b, b), range(2), {}, "a tuple"),
        (lambda b: {b[0]: b}, range(99), {}, "for one batch"),
        (lambda b: {"a": b}, [{"a": 1}], {"keep": "a"}, "both a kept column"),
        (list, [{"a": 1}], {"keep": "b"}, "no column 'b'"),
        (list, {"a": [1]}, {}, "can't be a dict"),
        (list, {1}, {}, "can't be a set"),
        (list, 5, {}, "not int"),
        (list, "some text", {}, "doesn't exist"),
        (list, [1], {"out": "x.csv"}, "formats are"),
        (list, [1], {"out": "no/x.npy"}, "its folder"),
        (list, [1], {"out": "x.npy", "keep": "a"}, "no place"),
        (list, [1], {"batch_size": 0}, "batch_size"),
        (list, [1], {"batch_length": 9}, "needs sort_by"),
        (lambda b: [{1}], [1], {"out": "x.jsonl"}, "can't hold a set"),
        (lambda b: [b"a\0"], [1], {"out": "x.npy"}, "zero byte"),
        (lambda b: [1, "a"], [1, 2], {"out": "x.parquet"}, "try .jsonl"),
    ],
)
def test_bad_input_is_refused(f, rows, options, words):
    with pytest.raises(InputError, match=words):
        map_batches(f, rows, ["cpu"], **options)
    assert not os.listdir()


def test_on_gpus_results_come_to_the_host(cupy):
    found = map_batches(lambda x, device: device.xp.asarray(x) * 2, np.arange(99.0), [0, 0])
    assert_array_equal(found, 2 * np.arange(99.0), strict=True)


@pytest.mark.parametrize("later", [None, "r.npy", "r.jsonl"])
def test_what_a_clusters_workers_stored_is_reused_here_unless_it_is_gone(dask_cluster, later, capsys):
    def wide(rows):
        if rows[0] >= 300 and Path("TRAP".lower()).exists():  # a file that it names would count as input
            raise ValueError("trapped")
        return np.repeat(rows[:, None], 1024, axis=1)

    Path("trap").touch()
    with pytest.raises(ValueError, match="trapped"):
        map_batches(wide, rows := np.arange(999), out="r.npy", run_dir="run", cluster=dask_cluster.client)
    min(Path("run").glob("rows-*/*")).unlink()
    Path("trap").unlink()
    found = map_batches(wide, rows, ["cpu"], out=later, run_dir="run")
    if later == "r.jsonl":
        found = [json.loads(line)["output"] for line in found.read_text().splitlines()]
    assert_array_equal(found, np.repeat(rows[:, None], 1024, axis=1), strict=True)
    assert "reusing" in capsys.readouterr().err
    assert bool([*Path("run").glob("rows-*")]) == (later is None)


def test_stored_rows_give_the_same_files_with_bad_rows_and_a_type_that_widens(dask_cluster):
    def uneven(rows):
        assert not {0, 77, 998}.intersection(rows)
        wide = np.repeat(rows[:, None], 512, axis=1)
        return {"a": wide if rows[0] < 500 else wide + 0.5, "b": rows.astype(">i2"), "c": [*map(str, rows)]}

    map_batches(uneven, np.arange(999), ["cpu"], out="here.npy", on_error="collect")
    map_batches(uneven, np.arange(999), out="there.npy", on_error="collect", cluster=dask_cluster.client)
    for key in "abc":
        assert Path(f"there_{key}.npy").read_bytes() == Path(f"here_{key}.npy").read_bytes()
    assert not [*Path().glob(".*")]


def test_on_a_cluster(dask_cluster):
    Path("t.txt").write_text("\n".join(TEXTS))
    found = map_batches(lengths, "t.txt", cluster=dask_cluster.scheduler_file, sort_by=len, run_dir="run")
    assert_array_equal(found, lengths(TEXTS))
