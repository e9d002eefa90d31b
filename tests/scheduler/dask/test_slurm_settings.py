"""What needs no Slurm. The rest is in tests/slurm."""

import pytest

from gpujobs import InputError, Slurm, task_parallel
from gpujobs.cli import main
from gpujobs.scheduler.dask.slurm_node import card_groups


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


@pytest.mark.parametrize(
    "words", ["--slurm gpu", "--slurm jobs=0", "--slurm security=0", "--cluster a:1 --slurm jobs=1"]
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
