"""The results as files to send, and as the tables in docs/gpu.md."""

import json
import re
from collections import Counter
from pathlib import Path

from benchmarks.evidence.steps import STEPS

BAD = ("FAILED", "unfinished")
NOT_RUN = {"rows": [], "skipped": "not run"}


def summary(result: dict) -> str:
    rows = result["rows"]
    if not rows:
        return result.get("skipped", "there are none")
    counts = Counter(row["verdict"] for row in rows)
    parts = [f"{counts['ok']} passed"] if counts["ok"] else []
    parts += [row["result"] for row in rows if "result" in row]
    for verdict in BAD:
        if names := [row["name"].rpartition("::")[2] for row in rows if row["verdict"] == verdict]:
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            parts.append(f"**{verdict}**: {', '.join(f'`{name}`' for name in names[:3])}{more}")
    if reasons := dict.fromkeys(row["detail"] for row in rows if row["verdict"] == "skipped"):
        parts.append(f"{counts['skipped']} skipped ({'; '.join(reasons)})")
    return "; ".join(parts)


def _table(*rows: list[str]) -> str:
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def _gpus(machine: dict) -> str:
    return " and ".join(f"{count} × {name}" for name, count in Counter(machine["gpus"]).items())


def tables(evidence: dict) -> str:
    machine, results = evidence["machine"], evidence["steps"]
    where = _gpus(machine) if machine["real"] else "**no GPU: this is a rehearsal**"
    parts = [
        f"`make gpu-evidence` ran on {evidence['date']} with {machine['cores']} cores and {where}.\n"
        f"Commit {machine['commit']}, source {machine['source']}; {machine['system']};\n"
        f"{machine['libraries']}.",
        _table(
            ["Feature", "On a real GPU" if machine["real"] else "In the rehearsal"],
            *([step.feature, summary(results.get(step.name, NOT_RUN))] for step in STEPS),
        ),
    ]
    if timed := [row for result in results.values() for row in result["rows"] if "result" in row]:
        keys = ("name", "detail", "result", "target", "verdict")
        cells = ([row[key] for key in keys] for row in timed)
        parts.append(_table(["Workload", "Medians", "Result", "Target", ""], *cells))
    return "\n\n".join(parts)


def failures(evidence: dict) -> list[str]:
    return [
        f"## {name}: {row['name']}\n\n````\n{row['detail'] or result['output']}\n````"
        for name, result in evidence["steps"].items()
        for row in result["rows"]
        if row["verdict"] in BAD
    ]


def save(evidence: dict, folder: Path) -> None:
    _replace(folder / "evidence.json", json.dumps(evidence, indent=1))
    _replace(folder / "evidence.md", "\n\n".join(["# GPU evidence", tables(evidence), *failures(evidence)]))


def is_evidence(evidence: dict) -> bool:
    """Whether anything came to a verdict on a real GPU."""
    verdicts = {row["verdict"] for result in evidence["steps"].values() for row in result["rows"]}
    return evidence["machine"]["real"] is True and bool(verdicts - {"skipped", "unfinished"})


def write_docs(evidence: dict, page: Path) -> None:
    if not is_evidence(evidence):
        raise ValueError("it holds no result from a real GPU")
    text, gpus = page.read_text("utf-8"), _gpus(evidence["machine"])
    headline = f"**`make gpu-evidence` has run on {gpus}.** What it didn't pass there is unproven."
    for name, content in (("headline", headline), ("tables", tables(evidence))):
        found = re.search(rf"<!-- evidence: {name} -->\n(.*?)\n<!-- end -->", text, re.DOTALL)
        if not found:
            raise ValueError(f"{page} has no place marked for the {name}")
        text = text[: found.start(1)] + content + text[found.end(1) :]
    _replace(page, text)


def _replace(path: Path, text: str) -> None:
    (partial := path.with_name(f"{path.name}.partial")).write_text(text.rstrip() + "\n", "utf-8")
    partial.replace(path)
