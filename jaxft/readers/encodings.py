"""Which encoding a file is read in. One that is not Unicode can only be guessed, so the guess is shown."""

import codecs
import dataclasses
import json
from collections import Counter
from pathlib import Path
from typing import Any

from jaxft.errors import UserError, warn_plainly

_WESTERN, _WITH_WESTERN = "cp1252", "jaxft_cp1252"
_GUESSES = (_WESTERN, "cp1250", "cp1251", "mac-roman", "gb18030", "big5", "cp932", "cp949")
# A few letters fit several encodings about as well, and then the commonest is meant.
_NEARLY_AS_LIKELY = 0.7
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
            encoding = json.detect_encoding(file.read(4))
        if "8" not in encoding or not (found := _first_foreign(path)):
            return encoding, "strict"
        if self.encoding and codecs.lookup(self.encoding).name not in (_WESTERN, "utf-8"):
            return self.encoding, "strict"
        (number, sample), assumed = found, _WESTERN
        if not self.encoding and encoding != "utf-8-sig":
            assumed = _guess(sample)
        codec = ("utf-8", _WITH_WESTERN) if assumed == _WESTERN else (assumed, "strict")
        if not self.encoding:
            line = sample.splitlines()[0]
            start = max(next(n for n, byte in enumerate(line + b"\x80") if byte > 127) - 40, 0)
            shown = line[start : start + 120].decode(
                codec[0], _WITH_WESTERN if assumed == _WESTERN else "replace"
            )
            note = f"file is not Unicode, and was read as {assumed}: {path}, line {number} has {shown!r}."
            if self.notes is None:
                warn_plainly(f"A {note} If that is wrong, save it as UTF-8.")
            else:
                self.notes[f"{note} If that is wrong, set the task's encoding"] = 1
        return codec


def _first_foreign(path: Path) -> tuple[int, bytes] | None:
    """The number of the first line that is not UTF-8, and the bytes from there on."""
    decoder, lines = codecs.getincrementaldecoder("utf-8")(), 1
    with path.open("rb") as file:
        while True:
            block = file.read(_SAMPLE_BYTES)
            try:
                decoder.decode(block, final=not block)
            except UnicodeDecodeError as error:
                before, data = error.object[: error.start], error.object + file.read(_SAMPLE_BYTES)
                start = max(before.rfind(b"\n") + 1, before.rfind(b"\r") + 1)
                sample = data[start : error.start + _SAMPLE_BYTES]
                return lines + before.count(b"\n"), sample.rpartition(b"\n")[0] or sample
            if not block:
                return None
            lines += block.count(b"\n")


def _guess(sample: bytes) -> str:
    text = sample.decode(errors="surrogateescape")
    strays = sum("\udc80" <= letter <= "\udcff" for letter in text)
    if 2 * strays <= sum(letter > "\x7f" for letter in text):  # It is UTF-8 with some stray bytes.
        return _WESTERN
    import chardet  # Here, since `jaxft score` needs only the standard library.

    found = chardet.detect_all(sample, ignore_threshold=True, include_encodings=_GUESSES, compat_names=False)
    likely = [
        each["encoding"] for each in found if each["confidence"] >= _NEARLY_AS_LIKELY * found[0]["confidence"]
    ]
    return _WESTERN if _WESTERN in likely or likely[0] not in _GUESSES else likely[0]
