"""Finding many phrases in much text, in time that hardly depends on how many there are."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from lightning_safety.diagnosis.evidence import Weight
from lightning_safety.diagnosis.ranks import RANKS_PATTERN

# Every repeat is bounded, so that no input takes more than linear time.
_PLACEHOLDERS = {
    " ": r"\W{1,80}",
    " * ": r"(?s:.{1,500}?)",
    "#": r"\d{1,20}",
    "{ranks}": f"(?P<ranks>{RANKS_PATTERN})",
}
_LETTERS_ONLY = bytes(byte if bytes([byte]).islower() else ord(" ") for byte in range(256))


@dataclass(frozen=True)
class LogSignature:
    """A phrase, and what it means.

    Case does not matter. A space stands for any run of blanks and punctuation, `` * `` for up to 500 characters, ``#``
    for a number, and ``{ranks}`` for the ranks at fault.
    """

    phrase: str
    cause: str
    weight: Weight
    explains: tuple[str, ...] = ()
    is_termination: bool = False

    @cached_property
    def words(self) -> set[bytes]:
        return set(_words(self.phrase.replace("{ranks}", "").lower().encode()))

    @cached_property
    def pattern(self) -> re.Pattern[bytes]:
        first, *rest = re.split(r"( \* | |#|\{ranks\})", self.phrase.lower())
        # The check for a word's start comes second, since a pattern that begins with a literal is many times faster.
        parts = [re.escape(first), f"(?<![a-z]{re.escape(first)})" * first[0].isalpha()]
        parts += [_PLACEHOLDERS.get(piece, re.escape(piece)) for piece in rest]
        return re.compile("".join([*parts, "(?![a-z0-9])" * self.phrase[-1].isalnum()]).encode())


class Catalogue:
    """Signatures that are searched for together."""

    def __init__(self, signatures: list[LogSignature]) -> None:
        self._signatures = signatures
        self._words = {word for signature in signatures for word in signature.words}

    def search(self, text: bytes) -> Iterator[tuple[LogSignature, Iterator[re.Match[bytes]]]]:
        """Each signature that may be in ``text``, with its matches.

        Going through the text's words once costs as much as ten searches, and rules out nearly every phrase.
        """
        text = text.lower()
        words = self._words.intersection(_words(text))
        return ((found, found.pattern.finditer(text)) for found in self._signatures if found.words <= words)

    def found_in(self, message: str) -> list[LogSignature]:
        """The signatures that one error message matches, in the catalogue's order."""
        return [signature for signature, matches in self.search(message.encode(errors="replace")) if any(matches)]


def _words(text: bytes) -> list[bytes]:
    return text.translate(_LETTERS_ONLY).split()
