"""A shell file's statements, and which of them only set up the shell for those that follow."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterable, Iterator

from gpujobs.errors import InputError

MOST_LINES = 2000
"""Of one statement."""
_SETUP = re.compile(
    r"(cd|pushd|popd|source|\.|export|unset|set|shopt|alias|unalias|ulimit|umask|declare|typeset"
    r"|readonly|trap|module|ml|deactivate|workon"
    r"|(conda|mamba|micromamba|pyenv|spack)( env)? (de)?(activate|load|shell))( .*)?"
    r"|(IFS=\S* )?(read|mapfile|readarray) .*<.*|let .*|\(\(.*\)\)"
    r"|eval .*(hook|init|shellenv|activate).*|exec \d*[<>&].*|([A-Za-z_]\w*\+?=\S*( |$))+"
)
_HARMLESS = re.compile(r"(\[\[?|test|exit|return|true|:|mkdir -p|command -v|fi|case|esac|for|done)( .*)?")
_KEYWORDS = re.compile(r"^((if|then|elif|else|do|!|\{|\}|case \S+ in|[^\s()]+\))( |$))+")
_FUNCTION = re.compile(r"(function\s+[\w:.-]+(\s*\(\))?|[\w:.-]+\s*\(\))\s*[{(].*[})]\s*(#[^\n]*)?", re.S)
_HIDDEN = re.compile(r"""\\.|'[^']*'|"(?:\\.|\$\([^()]*\)|[^"\\])*"|`[^`]*`|(?<!\S)#[^\n]*""", re.S)
_NESTED = re.compile(r"\$\{[^{}]*\}|\$\(\([^()]*\)\)|(?:\$|<|(?<==))\([^()]*\)")
_CLOSED = re.compile(r"\([^()'\"`]+\)|\{[^{}'\"`]+\}")
_OPENS = re.compile(r"""['"`({]|<<|(&&|\|)\s*$|(^|[;&|])\s*(if|for|while|until|case|select)\b""")
_PLAIN = re.compile(r"[\w@+,./-]+(?: +[\w@%+=:,./-]+)*", re.ASCII)


def bash() -> str:
    return shutil.which("bash") or "/bin/sh"


def is_plain(command: str) -> bool:
    """Whether it is only words between spaces, in which a shell has nothing to expand."""
    return bool(_PLAIN.fullmatch(command))


def words_of(command: str) -> list[str]:
    if is_plain(command):
        return command.split()
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        return list(lexer)
    except ValueError:  # quoting that only the shell understands, or an apostrophe in a comment
        return command.split()


def skeleton(text: str) -> str:
    """The text without its comments, and with `_` for whatever is quoted or substituted."""
    text, count = _HIDDEN.sub(lambda found: "" if found[0][0] == "#" else "_", text), 1
    while count:
        text, count = _NESTED.subn("_", text)
    return text.strip()


def statements(lines: Iterable[str], source: str) -> Iterator[tuple[int, str]]:
    """Each with the number of its first line. A loop, a function or a quotation may take several lines."""
    begun: list[str] = []
    for number, line in enumerate(lines, 1):
        if not begun and line.lstrip()[:1] in ("", "#"):
            continue
        begun.append(line)
        if len(begun) > MOST_LINES and not _is_continued(line):
            break
        if _is_continued(line) or not _is_whole(text := _joined(begun)):
            continue
        yield number + 1 - len(begun), text
        begun = []
    if begun and _is_continued(begun[-1]):
        raise InputError(f"{source} ends in a backslash, in the middle of a command")
    if begun:
        raise InputError(
            f"{source}, line {number + 1 - len(begun)}, opens a quotation or a block that never ends"
        )


def _is_continued(line: str) -> bool:
    return bool((len(line.rstrip()) - len(line.rstrip().rstrip("\\"))) % 2)


def _joined(lines: list[str]) -> str:
    if any("<<" in line for line in lines):  # a here-document keeps its backslashes
        return "\n".join(lines).strip()
    return "".join(line.rstrip()[:-1] if _is_continued(line) else f"{line}\n" for line in lines).strip()


def _is_whole(text: str) -> bool:
    """bash decides, but only where there is doubt, since asking takes milliseconds."""
    if not _OPENS.search(text) or ("\n" not in text and not _OPENS.search(_CLOSED.sub("_", skeleton(text)))):
        return True
    plain = {**os.environ, "LC_ALL": "C"}
    said = subprocess.run([bash(), "-n"], input=text.encode(), capture_output=True, env=plain).stderr
    return not re.search(
        rb"unexpected (EOF|end of file)|by end-of-file|end of file unexpected|Unterminated", said
    )


def is_setup(text: str) -> bool:
    """Whether a statement changes the shell and does no work. `cd a && python b.py` is a job of its own."""
    outline = skeleton(text)
    if _FUNCTION.fullmatch(outline) or (
        re.fullmatch(r":( _)+", outline) and re.search(r"\$\{\w+:?[=?]", text)
    ):
        return True
    if outline.startswith("for ") and re.search(r"\s(source|\.) ", outline):  # which may be the work itself
        return False
    parts = _parts(outline)
    if "||" in outline or outline.startswith(
        ("if ", "case ")
    ):  # with a complaint, as in `cd a || { echo no; exit; }`
        parts = [part for part in parts if not re.fullmatch(r"(echo|printf)[^>|]*(>&2)?", part)]
    if re.match(r"eval\s.*(hook|init|shellenv|activate)", text) and len(parts) == 1:
        return True
    sets = [bool(_SETUP.fullmatch(part)) and not re.search(r"\||&$", part) for part in parts]
    return any(sets) and all(it or _HARMLESS.fullmatch(part) for it, part in zip(sets, parts, strict=True))


def _parts(outline: str) -> list[str]:
    parts = (_KEYWORDS.sub("", " ".join(part.split())) for part in re.split(r"&&|\|\||[;\n]", outline))
    return [part for part in parts if part]


def sets_up_for_others(outline: str, in_script: bool) -> bool:
    """Whether a job also changes its shell, in a way that seems meant for later lines."""
    parts = [] if outline.startswith("(") else _parts(outline)
    if parts and re.fullmatch(r"cd (-|[./]+)|popd|(conda )?deactivate", parts[-1]):
        return False
    return any(_SETUP.fullmatch(part) for part in (parts if in_script else parts[-1:]))


def as_setup(text: str) -> str:
    """A statement as it runs before each job, which fails rather than run in the wrong place."""
    outline = skeleton(text)
    if re.fullmatch(r"(cd|pushd|module|ml|\w+ activate)\b[^;&|\n]*", outline):
        text = f"{{ {text}\n}} || exit"
    if re.search(r"\bconda activate\b", outline):  # a function, which only an interactive shell has
        return f'[ "$(type -t conda)" = function ] || eval "$(conda shell.bash hook)"\n{text}'
    return f"shopt -s expand_aliases\n{text}" if outline.startswith("alias ") else text
