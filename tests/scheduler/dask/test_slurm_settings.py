"""What needs no Slurm. The rest is in tests/slurm."""

import pytest

from gpujobs import InputError, Slurm, task_parallel
from gpujobs.cli import main
from gpujobs.scheduler.dask.slurm_node import card_groups
from gpujobs.scheduler.dask.slurm_settings import with_gpus
from gpujobs.scheduler.dask.slurm_workers import cards_in


def test_settings_as_people_type_them():
    words = [
        "Partition=gpu",
        "time=30",
        "account=0042",
        "n-workers=8",
        "cores=2",
        "job-extra-directives=--qos=a",
    ]
    asked = Slurm.parse([*words, "job_extra_directives=['-C a100']"])
    texts = {"queue": "gpu", "walltime": "30", "account": "0042"}
    assert asked.settings == {**texts, "cores": 2, "job_extra_directives": ["--qos=a", "-C a100"]}
    assert (asked.jobs, asked.gpus) == (8, None)
    asked = Slurm(n_workers=2, partition="gpu", job_extra_directives="--qos=a")
    assert (asked.jobs, asked.settings) == (2, {"queue": "gpu", "job_extra_directives": ["--qos=a"]})


@pytest.mark.parametrize(
    ("given", "gpus", "expected"),
    [
        ([], None, ["--gres=gpu:1"]),
        (["-G 2"], None, ["-G 2"]),
        (["--gres=shard:1"], None, ["--gres=shard:1"]),
        (["--gres=scratch:9", "--gres-flags=x"], None, ["--gres-flags=x", "--gres=scratch:9,gpu:1"]),
        (["--gres gpu:a100:1,scratch:9 --qos=a"], 2, ["--qos=a", "--gres=scratch:9,gpu:a100:2"]),
        (["--gpus-per-node=1g.5gb:4"], 2, ["--gres=gpu:1g.5gb:2"]),
        (["--gpus=4"], 0, []),
    ],
)
def test_asking_for_cards_keeps_their_type_and_all_else_that_was_asked_for(given, gpus, expected):
    assert with_gpus(given, gpus, needed=1) == expected


def test_jobs_on_another_cluster_which_could_not_be_cancelled_are_refused():
    with pytest.raises(InputError, match="SLURM_CLUSTERS"):
        with_gpus(["--clusters=gpu"], None, needed=1)


def test_a_nodes_cards_are_counted_whatever_their_types():
    assert cards_in("Mem=1 GRES=gpu:a100:2(IDX:0-1),gpu:1g.5gb:1(IDX:3),tmp(CNT:9)") == 3
    assert (cards_in("GRES=gpu:4(IDX:0-3)"), cards_in("GRES=")) == (4, 0)


@pytest.mark.parametrize(
    "words",
    [
        "--slurm gpu",
        "--slurm jobs=0",
        "--slurm security=0",
        "--slurm mem=4000",
        "--cluster a:1 --slurm jobs=1",
    ],
)
def test_bad_settings_are_refused(words):
    assert main(["run", *words.split(), "--", "true"]) == 2


def test_without_slurm_it_says_so(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match="no sbatch"):
        task_parallel(abs, [1], cluster="slurm")


@pytest.mark.parametrize(
    ("granted", "size", "groups"),
    [
        ("", 1, [""]),
        ("NoDevFiles", 1, [""]),
        ("2,3", 1, ["2", "3"]),
        ("0,1,2,3,4", 2, ["0,1", "2,3"]),
        ("0", 2, ["0"]),
    ],
)
def test_granted_cards_are_shared_out(granted, size, groups):
    assert card_groups(granted, size) == groups
