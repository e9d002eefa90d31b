"""A `for` loop that starts its commands in the background, written out so that each is a job."""

import re
import shlex
import subprocess
from collections.abc import Iterable, Iterator

from gpujobs.scheduler.shell.order import is_trivial
from gpujobs.scheduler.shell.statements import bash, is_setup, skeleton, statements

MOST_BYTES = 60_000
"""Of a loop when written out. Each of its jobs repeats the assignments before it."""
_FOR = re.compile(r"for (\w+) in ([^;\n]*)[;\n]\s*do\s(.*?)[;\s]*\bdone(\s*;\s*wait)?", re.S)
_KNOWN_WORDS = re.compile(r"""([\w\s.,:=/{}'"*?@%+-]|\$\(seq[-\w. ]+\))+""")
_BACKGROUND = re.compile(r"([^;\n]*|\(.*\)[^;\n]*|\{.*\}[^;\n]*)&", re.S)


def unrolled(found: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    sees_files = True  # the same that a pattern would match at this line
    for number, text in found:
        yield from ((number, each) for each in _turns(text, sees_files) or [text])
        sees_files = sees_files and bool(re.fullmatch(r"(export |\w+=|set -[eux]|mkdir -p )[^;&|]*", text))


def _turns(text: str, sees_files: bool) -> list[str] | None:
    loop = _FOR.fullmatch(text) if text.startswith("for ") else None
    if not (loop and "&" in text and _KNOWN_WORDS.fullmatch(loop[2])):
        return None
    if re.search(r"\$!|<<", text) or (re.search("[*?]", loop[2]) and not sees_files):
        return None
    if subprocess.run([bash(), "-n"], input=loop[3].encode(), capture_output=True).returncode:
        return None  # it was two loops in a row
    body: list[str] = []
    for _, part in statements(loop[3].splitlines(), "a loop"):
        outline = skeleton(part)
        if inner := _turns(part, sees_files):
            body += inner
        elif _BACKGROUND.fullmatch(outline) or outline == "wait" or is_setup(part) or is_trivial(outline):
            body.append(part)
        else:
            return None
    words = subprocess.run([bash()], input=f"printf '%s\\0' . {loop[2]}".encode(), capture_output=True).stdout
    values = words.decode(errors="replace").split("\0")[1:-1]
    if not values or "\ufffd" in "".join(values):  # bash may know what to do with them
        return None
    turns = [part for value in values for part in (f"{loop[1]}={shlex.quote(value)}", *body)]
    return turns + ["wait"] * bool(loop[4]) if sum(map(len, turns)) < MOST_BYTES else None
