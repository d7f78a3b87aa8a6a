"""From a log of any size and shape to its signs of failure, in one pass and in bounded memory."""

import re
from codecs import BOM_UTF8
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice

from lightning_safety.diagnosis.lines import REACH, TRACEBACK, Line, exception_under
from lightning_safety.diagnosis.phrases import Catalogue, Signature
from lightning_safety.diagnosis.sightings import Job, Sighting, Weight
from lightning_safety.diagnosis.signatures import SIGNATURES, signatures_in

MATCHES_READ = 10_000  # of one signature; past that it is a flood, of which each block's last few are enough
_ANY_EXCEPTION = Signature("any exception that no signature knows", "exception", Weight.ERROR)

_TERMINAL_CODES = re.compile(rb"\x1b(?:\[[0-?]{0,40}[ -/]{0,4}[@-~]|\][^\x07\x1b\n]{0,500}(?:\x07|\x1b\\)|\(B)")
_STRAY_BYTES = bytes([*range(7), 8, *range(14, 27), *range(28, 32), 127, 0xFE, 0xFF])
_ERROR_NAME = re.compile(rb"E(?:rror|xception)(?=:|\n| \[rank)")
_NAME_BEFORE = re.compile(rb"[\w.]{0,100}\Z")
_HEADER = re.compile(re.escape(TRACEBACK))
# Each starts with a literal, which makes the search many times faster.
_COUNTERS = [re.compile(start + rb"['\"]?[ =:] {0,12}(\d[\d.]{0,12})") for start in (b"tep", b"teration", b"poch")] + [
    re.compile(rb"\| {0,8}(\d{1,12})/\d")
]
_ALL_WELL = [
    Signature(phrase, "", Weight.CLUE)
    for phrase in (
        "Trainer.fit stopped",
        "Training completed",
        "Training complete",
        "Training finished",
        "Finished training",
        "train_runtime",
        "exits successfully",
        "is moving again",
    )
]
_CATALOGUE = Catalogue(SIGNATURES + _ALL_WELL)
_SETTINGS = {
    "world_size": rb"(?:world[ _]size|nranks|MEMBER: \d+/|processes registered\. Starting with)",
    "micro_batch_size": rb"(?:micro_batch_size|per_device_train_batch_size)",
    "sequence_length": rb"(?:sequence_length|max_seq_length|seq_length|max_seq_len)",
}


class LogReader:
    """Reads a job's logs one after another, and notes in ``job`` the settings that they print."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._sources = 0
        self._matches: Counter[Signature] = Counter()

    def read(self, blocks: Iterable[bytes], rank: int | None = None) -> list[Sighting]:
        """The sightings in one log. ``rank`` is whose log it is, if its name tells."""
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
        return log.sightings()

    def _some(self, signature: Signature, matches: Iterator[re.Match], fresh: range) -> list[re.Match]:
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


class _Log:
    """What one log has shown so far."""

    def __init__(self, source: int, rank: int | None) -> None:
        self.source, self.rank = source, rank
        self.has_rank_tags = False
        self.seen: dict[tuple, tuple[Sighting, float]] = {}  # each kind's first sighting, and where its last one is
        self.counters = [deque[tuple[int, bytes]](maxlen=400) for _ in _COUNTERS]
        self.well_until = -1

    def note(self, signature: Signature, line: Line, offset: int, named: bytes | None) -> None:
        position = offset + line.start
        if signature in _ALL_WELL:
            if not line.is_mention:
                self.well_until = max(self.well_until, position)
            return
        if (weight := _weigh(signature, line)) is None:
            return
        speaker = line.rank(trust_labels=not self.has_rank_tags and self.rank is None)
        speaker = self.rank if speaker is None else speaker
        ranks = tuple(map(int, named.split(b","))) if named else () if speaker is None else (speaker,)
        message = re.sub(rb"\d+", b"", line.rest[:80]) if signature is _ANY_EXCEPTION else None
        key = (signature, weight, ranks, message)
        if key in self.seen:
            first, _ = self.seen[key]
        else:
            waiting = signature.cause == "hang" and not named
            place = (self.source, position)
            quote = line.match if weight is Weight.CLUE else line.quote
            if signature is _ANY_EXCEPTION and (frame := line.innermost_frame):
                quote += f"\nat {frame}"
            first = Sighting(signature.cause, weight, quote, ranks, place, signature.explains, waiting)
        self.seen[key] = first, float("inf") if line.is_uncaught else position

    def note_progress(self, text: bytes, offset: int) -> None:
        if self.seen:
            for pattern, values in zip(_COUNTERS, self.counters, strict=True):
                values.extend((offset + m.start(), m[1]) for m in deque(pattern.finditer(text), values.maxlen))

    def sightings(self) -> list[Sighting]:
        """All that the job did not outlive."""
        kept = []
        for sighting, last in self.seen.values():
            steps = max(len({value for place, value in values if place > last}) for values in self.counters)
            if steps < (50 if sighting.weight is Weight.CLUE else 2) and last > self.well_until:
                kept.append(sighting)
            elif steps < 50 and sighting.weight <= Weight.ERROR:
                kept.append(replace(sighting, weight=Weight.OUTLIVED))
        # Once the scheduler has called time, it is the one that kills.
        called = [s.place for s in kept if s.cause == "preempted" and s.weight is Weight.OUTSIDE]
        return [s for s in kept if not called or s.place <= min(called) or s.weight <= Weight.ERROR]


def _weigh(signature: Signature, line: Line) -> Weight | None:
    """The signature's weight, or less if the line does not mean it as a failure."""
    weight = signature.weight
    if weight is Weight.CLUE or line.is_uncaught:
        return weight
    if line.is_mention:
        return None
    # Launchers and schedulers announce a death at any log level; programs do not.
    is_announcement = Weight.DEATH <= weight <= Weight.OUTSIDE and signature.cause != "network"
    if line.is_handled or (line.is_low_level and not is_announcement):
        return Weight.HANDLED if weight is Weight.ROOT else None
    return weight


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
