"""Files as other software writes them."""

import csv
import gzip
import json
import os
import pickle
import random
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gpujobs import InputError, JobError, map_batches
from gpujobs.inference.rows.files import rows_at
from gpujobs.inference.rows.sources import Unreadable

ROWS = [{"id": f"{n:04}", "text": f'é, "{n}";\u2028' + "\nmore" * (n % 7 == 0)} for n in range(900)]


def opened(*names):
    return rows_at(names)


def everything(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return (rows := opened(name)).read(0, rows.count)


def write(name, rows=ROWS):
    if name.endswith("parquet"):
        return pq.write_table(pa.Table.from_pylist(rows), name, row_group_size=333)
    with (gzip.open if name.endswith("gz") else open)(name, "wt", encoding="utf-8-sig", newline="") as file:
        if "jsonl" in name.lower():
            return file.writelines(
                f"{json.dumps(row, ensure_ascii=False)}\r\n" + "\n" * (n % 5 == 0)
                for n, row in enumerate(rows)
            )
        writer = csv.DictWriter(
            file, ["id", "text"], delimiter="\t" if "tsv" in name else ";" if "semi" in name else ","
        )
        writer.writeheader()
        return writer.writerows(rows)


@pytest.mark.parametrize(
    "name", ["a.jsonl", "a.JSONL.gz", "a.csv", "semi.csv", "a.tsv", "a.csv.gz", "a.parquet"]
)
def test_any_range_of_a_table_in_any_order(name):
    write(name)
    rows, rng = pickle.loads(pickle.dumps(opened(name))), random.Random(0)
    for start in [0, 10, 266, 899, *rng.sample(range(900), 20)]:
        stop = start + rng.choice([1, 10, 256, 400])
        assert rows.read(start, stop) == ROWS[start:stop]
    assert rows.count == 900 and map_batches(list, name, ["cpu", "cpu"]) == ROWS


def test_every_line_of_a_text_file_is_a_row():
    assert everything("a.txt", "\ufeffa \r\n\n b\x0c\u2028c\nd") == ["a ", "", " b\x0c\u2028c", "d"]
    assert everything("a.txt", "a\n") == ["a"] and everything("a.txt", "") == []


@pytest.mark.parametrize(
    "content",
    [
        "id,text\n1,a\n2,b\n",
        "id | text\n1|a\n\n2|b",
        "My corpus\n\nid;text\n1;a\n2;b\n;\n",
        'id, text\n1, "a"\n2, b',
        "sep=,\nid,text\n1,a\n2,b\n",
        "Title,,\nid,text,\n1,a,\n2,b,\n,,\n",
        ",id,text\n0,1,a\n1,2,b\n",
    ],
)
def test_csv_as_people_save_it(content):
    assert everything("a.csv", content) == [{"id": "1", "text": "a"}, {"id": "2", "text": "b"}]


def test_an_empty_row_shifts_no_other_and_titles_get_a_note(capsys):
    rows = everything("a.csv", "Title\nid,text\n1,a\n,\n2,b\n,\n,\n")
    assert [row["text"] for row in rows] == ["a", "", "b"]
    assert "line 2 for the header" in (err := capsys.readouterr().err) and "2 rows of empty cells" in err


def test_a_worker_that_jumps_between_shards_keeps_one_open():
    for n in range(30):
        Path(f"{n:02}.jsonl").write_text("{}\n" * 9)
    rows, before = opened("*.jsonl"), len(os.listdir("/dev/fd"))
    for start in range(0, 270, 18):
        assert rows.read(start, start + 2) == [{}, {}] and rows.place(start).endswith("line 1")
    assert len(os.listdir("/dev/fd")) <= before + 2


def test_large_rows_of_parquet_are_not_read_by_the_hundred():
    pq.write_table(pa.table({"a": [os.urandom(1 << 18) for _ in range(200)]}), "a.parquet")
    rows = opened("a.parquet")
    tracemalloc.start()
    try:
        assert len(rows.read(0, 2)) == 2 and tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


def test_one_column_and_plain_quotes():
    assert everything("a.csv", 'text\n"a,b"\n""\nc;d\n') == [{"text": t} for t in ("a,b", "", "c;d")]
    assert [row["b"] for row in everything("a.tsv", 'a\tb\n1\t"Hi" he said\n2\t"x\n')] == [
        '"Hi" he said',
        '"x',
    ]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", 'a,b\n1,"x\n2,y\n', "line 2: check its quotes"),
        ("a.csv", "a,a\n1,2\n", "two columns"),
        ("a.csv", "a,b\n".encode("utf-16"), "not UTF-8"),
        ("a.csv", "", "is empty"),
        ("a.txt", "a\rb\r", "CR alone"),
        ("a.json", '[{"a": 1}]', "one JSON list"),
        ("a.jsonl", '[\n{"a": 1}\n]', "one JSON list"),
        ("a.jsonl.gz", "no gzip", "can't read"),
        ("a.parquet", "no parquet", "can't be read as Parquet"),
        ("a.npy", "no array", "can't read"),
        ("a.xlsx", "", "no format that holds rows"),
    ],
)
def test_files_that_cannot_be_read_are_refused(name, content, words):
    with pytest.raises(InputError, match=words):
        everything(name, content)


@pytest.mark.parametrize(
    ("name", "content", "line"),
    [
        ("a.jsonl", b"{}\n" * 300 + b"\n{oops\n{}", 302),
        ("a.csv", b'a,b\n1,"x\ny"\n1,2,3\n1,2', 4),
        ("a.csv", b"a,b\n1,2\n1,\xe9\n1,2", 3),
        ("a.txt", b"a\n\xff\nb", 2),
    ],
)
def test_a_bad_row_is_named_by_its_file_and_line(name, content, line):
    rows = everything(name, content)
    with pytest.raises(JobError, match=f"{name}, line {line} failed"):
        map_batches(list, name, ["cpu"])
    expected = [None if isinstance(row, Unreadable) else row for row in rows]
    assert map_batches(list, name, ["cpu"], on_error="collect") == expected and expected[-2] is None


def test_shards_follow_each_other_and_keep_their_types():
    os.mkdir("d")
    for n, part in enumerate((range(40), range(0), range(40, 100))):
        pq.write_table(pa.table({"n": pa.array(part, pa.int8())}), f"d/{n}.parquet")
    Path("d/_SUCCESS").touch()
    path = map_batches(lambda b: [-r["n"] for r in b], "d", ["cpu"], keep="n", out="out.parquet")
    assert (table := pq.read_table(path))["n"].type == pa.int8()
    assert table.to_pydict() == {"n": [*range(100)], "output": [-n for n in range(100)]}
    assert opened("d/?.parquet").place(41) == "d/2.parquet, row 1"


def test_a_result_in_the_inputs_folder_neither_replaces_an_input_nor_becomes_one():
    os.mkdir("d")
    for name in ("d/a.jsonl", "d/b.jsonl"):
        write(name, ROWS[:2])
    with pytest.raises(InputError, match="would overwrite"):
        map_batches(list, "d", ["cpu"], out="d/b.jsonl")
    for name in ("d/x.npy", "d/x.npy.errors.jsonl", "d/x.npy.jsonl"):
        write(name.replace("x.npy", "y.jsonl"), ROWS[:2])
        os.rename(name.replace("x.npy", "y.jsonl"), name)
    assert [path.name for path in rows_at(["d"], Path("d/x.npy")).files] == [
        "a.jsonl",
        "b.jsonl",
        "x.npy.jsonl",
    ]
    os.rename("d/x.npy", "d/x_key.npy")
    with pytest.raises(InputError, match="would overwrite"):
        map_batches(lambda batch: {"key": batch}, "d", ["cpu"], out="d/x.npy")


def test_a_folder_or_pattern_gives_sorted_paths():
    names = ["d/10.txt", "d/2.txt", "d/sub/a.txt"]
    for name in (*names, "d/.hidden", "d/.git/x"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    os.symlink("..", "d/sub/up")
    assert map_batches(list, Path("d"), ["cpu"]) == names and opened("d/*.txt").read(0, 9) == names[:2]
    with pytest.raises(InputError, match="no file"):
        opened("d/*.png")


def test_an_array_file_is_read_by_workers_and_never_overwritten():
    np.save("a.npy", array := np.arange(200.0).reshape(100, 2))
    np.testing.assert_array_equal(map_batches(np.negative, "a.npy", ["cpu"]), -array)
    for rows in ("a.npy", np.load("a.npy", "r")):
        with pytest.raises(InputError, match="overwrite the input"):
            map_batches(np.negative, rows, ["cpu"], out="a.npy")


def test_a_file_that_changes_during_the_run_is_an_error():
    Path("a.txt").write_text("a\n" * 500)
    with pytest.raises(InputError, match="changed while"):
        map_batches(lambda b: Path("a.txt").write_text("b\n" * 501) and b, "a.txt", ["cpu"])
