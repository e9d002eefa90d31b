"""A file of commands as jobs. Lines that set up the shell run again before each job that follows them."""

import os
import re
import shlex
from collections.abc import Iterator

from gpujobs.errors import InputError
from gpujobs.scheduler.shell.commands import Command, check_count
from gpujobs.scheduler.shell.loops import unrolled
from gpujobs.scheduler.shell.order import is_trivial
from gpujobs.scheduler.shell.statements import as_setup, is_setup, sets_up_for_others, skeleton, statements
from gpujobs.text import note

MOST_BYTES = 64 << 20
LONGEST_COMMAND = 128 * 1024 - 1
"""What Linux allows one argument, such as the one after `bash -c`."""
_VARYING = re.compile(r"(\$\(|`)\s*(date|mktemp|uuidgen|shuf)\b|\$\{?RANDOM\b|\$\$")
_BACKGROUND = re.compile(r"(?<![&<>|])&(?![&>])")
_OWN_NAME = re.compile(r"\$\{BASH_SOURCE(\[0\])?\}|\$BASH_SOURCE\b")
_WAIT = re.compile(r"wait( [^;&|\n]*)?|for [^;\n]*[;\s]+do\s+wait\b[^;\n]*[;\s]+done")
_KEEPS_PID = re.compile(r'[\w\[\]$]+\+?=\(?"?\$!"?\)?')
_VARIES = "runs before each job, and gives each another value; export the value before the run"
_LOOP = "is a loop, which runs as one job on one device; to spread it, echo its commands into gpujobs run"
_MIXED = "both works and sets up the shell, which then affects no other line; if it should, split the line"


def read_commands(data: bytes, source: str) -> list[Command]:
    """One command for each statement that does work."""
    if len(data) > MOST_BYTES:
        raise InputError(f"{source} is over {MOST_BYTES >> 20} MB, too large for a list of commands")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{source}, line {line}, is not UTF-8 text; save the file as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{source} is not UTF-8 text: it holds NUL bytes; save the file as UTF-8")
    notes: dict[str, int] = {}
    commands = []
    lines = re.split(r"\r\n|\r|\n", text.rstrip())
    found = list(unrolled(statements(lines, source)))
    for number, setup, job, waits in _jobs(found, text.startswith("#!"), notes):
        if re.search(r"\$\{?0|BASH_SOURCE", re.sub(r"'[^'\n]*'", "", setup + job)):
            setup, job = (
                f"BASH_ARGV0={shlex.quote(source)}\n{_OWN_NAME.sub('${0}', setup)}",
                _OWN_NAME.sub("${0}", job),
            )
        if len((setup + job).encode()) > LONGEST_COMMAND:
            what = "with the lines that set up its shell is" if setup else "is"
            raise InputError(
                f"{source}, line {number}, {what} over 128 kB, which Linux can't run; use a script"
            )
        # The same bytes in any locale.
        commands.append(Command(os.fsdecode(job.encode()), setup=os.fsdecode(setup.encode()), waits=waits))
    if not commands:
        raise InputError(f"{source} holds no commands; give one on each line")
    check_count(len(commands), source)
    for remark, number in notes.items():
        note(f"{source}, line {number}, {remark}")
    return commands


def _jobs(
    found: list[tuple[int, str]], in_script: bool, notes: dict[str, int]
) -> Iterator[tuple[int, str, str, bool]]:
    """Each job's line, set-up and text, and whether it waits. `notes` gets what may surprise, by its line."""
    setup, begun, waits = "", False, False
    outlines = [skeleton(text) for _, text in found]
    # A writer who says what runs in the background means the other lines to run in turn.
    in_background = sum(outline.endswith("&") for outline in outlines)
    in_turn = in_background > 1 or (in_background and any(map(_WAIT.fullmatch, outlines)))
    pending: list[tuple[int, str]] = []
    if_followed: dict[str, int] = {}
    for (number, text), outline in zip(found, outlines, strict=True):
        if outline in ("exit", "exit 0"):
            break
        is_wait = _WAIT.fullmatch(outline)
        waits = waits or (begun and bool(is_wait or re.match(r"wait[ ;]", outline)))
        if is_wait or _KEEPS_PID.fullmatch(text):
            continue
        if is_setup(text) or (
            not begun and re.fullmatch(r"((\[|test )[^;&|\n]*(\|\||&&) )?mkdir -p [^;&|\n]*", outline)
        ):
            pending.append((number, text))
            if _VARYING.search(text) and not outline.endswith("}"):
                if_followed.setdefault(_VARIES, number)
        else:
            setup += "".join(f"{as_setup(each)}\n" for _, each in pending)
            pending, begun = [], True
            if sets_up_for_others(outline, in_script):  # as long as each line does so for itself, all is well
                if_followed.setdefault(_MIXED, number)
            else:
                notes |= if_followed
            notes |= {remark: line for remark, line in if_followed.items() if remark != _MIXED}
            is_much = "\n" in text or _BACKGROUND.search(outline) or len(found) == 1
            if is_much and re.match(r"for\b|(while|until)\b(?!.*\bsleep\b)", outline):
                notes.setdefault(_LOOP, number)
            yield number, setup, _in_foreground(text, outline), waits
            blocks = in_turn and not outline.endswith("&") and not is_trivial(outline)
            waits = bool(blocks or re.match(r"(for|while)\b.*&.*\bwait\b", outline, re.S))
    # With no job to prepare, a line such as `source experiment.sh` is the work itself.
    for number, text in pending:
        if not begun or re.search(r"(^|[;&|])\s*(source|\.|mkdir) |\$\(|`", text):
            yield number, setup, text, waits
        if not re.match(r"(source|\.|mkdir) ", text):
            setup += f"{as_setup(text)}\n"


def _in_foreground(text: str, outline: str) -> str:
    """A job lasts until all that it has started is done. A final & is dropped, which keeps the exit code."""
    count = len(_BACKGROUND.findall(outline))
    is_work = outline.endswith("&") or re.match(
        r"(for|while|until)\b", outline
    )  # unlike in `server & client`
    if count and outline.endswith("&") and (found := re.fullmatch(r"(.*?)\s*&(\s+#[^\n]*)?", text, re.S)):
        text, count = found[1], count - 1
    if count and is_work and not re.search(r"\b(wait|kill)\b|<<", outline):
        return f'{text}\ncode=$?; for job in $(jobs -p); do wait "$job" || code=$?; done; exit $code'
    return text
