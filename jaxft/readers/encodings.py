"""Which encoding a file is read in. One that is not Unicode can only be guessed, so the guess is shown."""

import codecs
import dataclasses
import json
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from jaxft.errors import UserError, warn_plainly

_WESTERN, _WITH_WESTERN = "cp1252", "jaxft_cp1252"
_GUESSES = (_WESTERN, "cp1250", "cp1251", "mac-roman", "gb18030", "big5", "cp932", "cp949")
_SAMPLE_BYTES = 2**17


def _as_western(error: Any) -> tuple[str, int]:
    """Reads the bytes that are not valid UTF-8 as cp1252: real files and databases mix the two."""
    return error.object[error.start : error.end].decode(_WESTERN, "replace"), error.end


codecs.register_error(_WITH_WESTERN, _as_western)


def decode(data: bytes) -> str:
    return data.decode(errors=_WITH_WESTERN)


def check_encoding(name: str) -> None:
    try:
        b"a".decode(name or "ascii", "replace")
    except (LookupError, ValueError) as error:
        raise UserError(
            f"encoding={name} is none that Python knows. Use one like {', '.join(_GUESSES)}."
        ) from error


@dataclasses.dataclass(frozen=True)
class Decoding:
    encoding: str = ""
    """Of the files that are not Unicode. Empty: guessed."""
    notes: Counter[str] | None = None
    """Where a guess is noted. Without them it is a warning."""

    def of(self, path: Path) -> tuple[str, str]:
        """The codec for a file, and its handler of errors."""
        with path.open("rb") as file:
            marked = json.detect_encoding(file.read(4))
        if "8" not in marked or not (foreign := _first_foreign(path)):
            return marked, "strict"
        encoding = self.encoding or _guess(foreign)
        is_mixed = codecs.lookup(encoding).name in (_WESTERN, "utf-8")
        codec = ("utf-8", _WITH_WESTERN) if is_mixed else (encoding, "strict")
        if not self.encoding:
            line = foreign.sample.splitlines()[0].decode(codec[0], _WITH_WESTERN)
            start = max(next((n for n, letter in enumerate(line) if letter > "\x7f"), 0) - 40, 0)
            note = f"file is not Unicode, and was read as {encoding}: {path}, line {foreign.line} has "
            note += f"{line[start : start + 100]!r}. If that is wrong,"
            if self.notes is None:
                warn_plainly(f"A {note} save it as UTF-8.")
            else:
                self.notes[f"{note} set the task's encoding"] = 1
        return codec


class _Foreign(NamedTuple):
    """The first line that is not UTF-8."""

    line: int
    sample: bytes
    """From its start on."""
    unicode_before: int
    """How many bytes before it continue a character in UTF-8."""


def _first_foreign(path: Path) -> _Foreign | None:
    decoder, lines, continuing = codecs.getincrementaldecoder("utf-8")(), 1, 0
    with path.open("rb") as file:
        while True:
            block = file.read(_SAMPLE_BYTES)
            try:
                continuing += len(block) - len(decoder.decode(block, final=not block))
            except UnicodeDecodeError as error:
                before, data = error.object[: error.start], error.object + file.read(_SAMPLE_BYTES)
                start = max(before.rfind(b"\n") + 1, before.rfind(b"\r") + 1)
                continuing += start - len(before[:start].decode())
                return _Foreign(lines + before.count(b"\n"), data[start:], continuing)
            if not block:
                return None
            lines += block.count(b"\n")


def _guess(foreign: _Foreign) -> str:
    """Where the evidence is slight, as with a few signs or with stray bytes in UTF-8, cp1252 is meant."""
    import chardet  # Here, since `jaxft score` needs only the standard library.

    sample = foreign.sample.rpartition(b"\n")[0] or foreign.sample
    text = sample.decode(errors="ignore")
    strays, continuing = len(sample) - len(text.encode()), len(text.encode()) - len(text)
    if strays <= foreign.unicode_before + continuing or len({byte for byte in sample if byte > 127}) < 4:
        return _WESTERN
    found = chardet.detect_all(sample, ignore_threshold=True, include_encodings=_GUESSES, compat_names=False)
    scores = {each["encoding"]: each["confidence"] for each in found}
    scores[_WESTERN] = 1.5 * scores.get(_WESTERN, 0) + 0.02
    return max(_GUESSES, key=lambda encoding: scores.get(encoding, 0))
