"""From a log of any size and shape to its signs of failure, in one pass and in bounded memory."""

import re
from codecs import BOM_UTF8
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from lightning_safety.diagnosis.evidence import Evidence, JobSettings, Weight
from lightning_safety.diagnosis.logs.lines import REACH, TRACEBACK, Line, exception_under
from lightning_safety.diagnosis.logs.phrases import Catalogue, LogSignature
from lightning_safety.diagnosis.logs.signatures import SIGNATURES, signatures_in
from lightning_safety.diagnosis.logs.timeline import ALL_WELL, Finality, Sign, Timeline
from lightning_safety.diagnosis.ranks import read_ranks

MATCHES_READ = 10_000  # of one signature; past that it is a flood, of which each block's last few are enough
_ANY_EXCEPTION = LogSignature("any exception that no signature knows", "exception", Weight.ERROR)

_TERMINAL_CODES = re.compile(rb"\x1b(?:\[[0-?]{0,40}[ -/]{0,4}[@-~]|\][^\x07\x1b\n]{0,500}(?:\x07|\x1b\\)|\(B)")
_STRAY_BYTES = bytes([*range(7), 8, *range(14, 27), *range(28, 32), 127, 0xFE, 0xFF])
_ERROR_NAME = re.compile(rb"E(?:rror|xception)(?=:|\n| \[rank)")
_NAME_BEFORE = re.compile(rb"[\w.]{0,100}\Z")
_HEADER = re.compile(re.escape(TRACEBACK))
_CATALOGUE = Catalogue(SIGNATURES + ALL_WELL)
_SETTINGS = {
    "world_size": rb"(?:world[ _]size|nranks|MEMBER: \d+/|processes registered\. Starting with)",
    "micro_batch_size": rb"(?:micro_batch_size|per_device_train_batch_size)",
    "sequence_length": rb"(?:sequence_length|max_seq_length|seq_length|max_seq_len)",
}


class LogReader:
    """Reads a job's logs one after another, and notes in ``job`` the settings that they print."""

    def __init__(self, job: JobSettings) -> None:
        self.job = job
        self._sources = 0
        self._matches: Counter[LogSignature] = Counter()

    def read(self, blocks: Iterable[bytes], rank: int | None = None) -> list[Evidence]:
        """The evidence in one log. ``rank`` is whose log it is, if its name tells."""
        self._sources += 1
        log = _Log(self._sources, rank)
        for text, offset, fresh in _windows(blocks):
            if fresh.start == 0:
                self._note_settings(text)
            log.has_rank_tags |= b"[rank" in text
            for signature, matches in _CATALOGUE.search(text):
                for match in self._some(signature, matches, fresh):
                    log.note(signature, Line(text, *match.span()), offset, match.groupdict().get("ranks"))
            for line in self._exceptions(text, fresh):
                log.note(_ANY_EXCEPTION, line, offset, None)
            log.note_progress(text, offset)
        return log.evidence()

    def _some(self, signature: LogSignature, matches: Iterator[re.Match], fresh: range) -> list[re.Match]:
        first = list(islice(matches, MATCHES_READ - self._matches[signature]))
        self._matches[signature] += len(first)
        return [match for match in chain(first, deque(matches, maxlen=8)) if match.start() in fresh]

    def _exceptions(self, text: bytes, fresh: range) -> Iterator[Line]:
        starts = {exception_under(text, m.start()) for m in self._some(_ANY_EXCEPTION, _HEADER.finditer(text), fresh)}
        for match in self._some(_ANY_EXCEPTION, _ERROR_NAME.finditer(text), fresh):
            name = _NAME_BEFORE.search(text[max(0, match.start() - 100) : match.start()])
            if name and (name[0] or match[0] == b"Exception"):  # a bare "Error:" is how tools complain
                starts.add(match.start() - len(name[0]))
        for start in sorted(start for start in starts if start is not None):
            line = Line(text, start, start + 1)
            if line.ends_traceback and not signatures_in(line.rest.decode(errors="replace")):
                yield line

    def _note_settings(self, text: bytes) -> None:
        for name, label in _SETTINGS.items():
            if getattr(self.job, name) is None and (found := re.search(label + rb"['\"]?[ =:]{0,3}(\d{1,7})\b", text)):
                setattr(self.job, name, int(found[1]))


class _Log(Timeline):
    """What one log has shown so far."""

    def __init__(self, source: int, rank: int | None) -> None:
        super().__init__()
        self.source, self.rank = source, rank
        self.has_rank_tags = False

    def note(self, signature: LogSignature, line: Line, offset: int, named: bytes | None) -> None:
        if signature in ALL_WELL:
            if not line.is_mention:
                self.note_success(signature, offset + line.start)
            return
        if (weight := _weigh(signature, line)) is None:
            return
        speaker = line.rank(trust_labels=not self.has_rank_tags and self.rank is None)
        speaker = self.rank if speaker is None else speaker
        ranks = read_ranks(named) if named else () if speaker is None else (speaker,)
        message = re.sub(rb"\d+", b"", line.rest[:80]) if signature is _ANY_EXCEPTION else None
        key = (signature, weight, ranks, message)
        if key not in self.signs:
            waiting = signature.cause == "hang" and weight > Weight.ERROR and not named
            position = (self.source, offset + line.start)
            quote = line.match if weight is Weight.CLUE else line.quote
            if signature is _ANY_EXCEPTION and (frame := line.innermost_frame):
                quote += f"\nat {frame}"
            first = Evidence(signature.cause, weight, quote, ranks, position, signature.explains, waiting, line.message)
            self.signs[key] = Sign(signature, first)
        sign = self.signs[key]
        sign.last, sign.count = offset + line.stop, sign.count + 1
        sign.finality = max(sign.finality, _finality(signature, line))


def _weigh(signature: LogSignature, line: Line) -> Weight | None:
    """The signature's weight, or less if the line does not mean it as a failure."""
    weight = signature.weight
    if weight is Weight.CLUE or line.is_uncaught:
        return weight
    if line.is_mention or line.is_measurement or (signature.phrase.endswith("Killed\n") and not line.is_from_shell):
        return None
    if signature.is_termination:
        return weight
    # A stall or a stop is announced at any log level; an error is not.
    is_announcement = Weight.DEATH <= weight <= Weight.OUTSIDE and signature.cause != "network"
    if line.is_handled or (line.is_low_level and not is_announcement):
        return Weight.HANDLED if weight is Weight.ROOT else None
    return weight


def _finality(signature: LogSignature, line: Line) -> Finality:
    if signature.is_termination:
        return Finality.TERMINATED
    return Finality.UNCAUGHT if line.is_uncaught else Finality.RAISED if line.is_thrown else Finality.SAID


def _windows(blocks: Iterable[bytes]) -> Iterator[tuple[bytes, int, range]]:
    """Cleaned text, its offset in the log, and the part of it that is new and has ``REACH`` bytes on either side."""
    text, offset, done = b"\n", 0, 0
    for block in blocks:
        text += block.replace(b"\r\n", b"\n").replace(b"\r", b"\n").translate(None, _STRAY_BYTES)
        text = _TERMINAL_CODES.sub(b"", text).replace(BOM_UTF8, b"").replace("\N{NO-BREAK SPACE}".encode(), b" ")
        if len(text) > 32 * REACH:
            yield text, offset, range(done, len(text) - REACH)
            text, offset, done = text[-2 * REACH :], offset + len(text) - 2 * REACH, REACH
    yield text + b"\n", offset, range(done, len(text))
