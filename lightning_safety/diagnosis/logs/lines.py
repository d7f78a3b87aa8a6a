"""Reading the text around a match: who said it, and whether it was meant as a failure.

A log may have lost its line breaks, so a line also ends where the next one visibly starts.
"""

import re
from dataclasses import dataclass
from functools import cached_property

REACH = 16 * 1024  # nothing here looks further from a match than this
TRACEBACK = b"Traceback (most recent call last)"

_LINE_START = re.compile(
    rb"\n|\[(?:rank|default)\d+\]:|(?<![\d\[])\[?\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(?!\S* DUE)| [IWE]\d{4} \d\d:"
    rb'|File "|Traceback \(most|(?:it/s|s/it)[^\]\n]{0,80}\]'
)
_NEXT_LINE = re.compile(_LINE_START.pattern + rb"| Exception raised from| Compile with| During handling| The above exc")
_RANK = re.compile(rb"(?i)\[(?:global_)?rank[:= ]{0,2}(\d{1,7})\]|[ ,|]rank=(\d{1,7})\]|\bRank (\d{1,7})\]")
# What srun --label, torchrun --tee and mpirun --tag-output put first. It is the rank only where nothing says better.
_LABEL = re.compile(rb" {0,4}(\d{1,5}): |\[default(\d{1,3})\]:|\[\d+,(\d{1,7})\]<std")
_SPAWNED = re.compile(rb"Process (\d{1,7}) terminated with the following error")
_EXCEPTION = re.compile(rb"[A-Za-z_][\w.]{0,200}(?::|$)")
_PREFIXES = re.compile(rb"\[[^\[\]]*\]|\([^()]*\)|<std\w+>|\d[TZ]")

_LOUD = re.compile(rb"\b(?:ERROR|CRITICAL|FATAL|Uncaught|NCCL WARN|NVRM)\b|: error: |what\(\):|thread: \[")
_NATIVE_ERROR = re.compile(rb"what\(\):|\[[EF]\d* [^\]]*\.cpp:\d+\]")
_HEDGE = re.compile(
    rb"(?i)\b(?:if|in case|avoids?|prevents?|tip|hint|note|no|without|sample|prompt|example|text)\b[^.\]]*$"
)
_CODE = re.compile(rb"\b(?:raise \w+\(|except |print\().*$|\w\(f?['\"]$|^\s*# |\xe2\x94\x82 +\d+ ")
_REPORT = re.compile(
    rb"(?i)\b(?:error|fatal|critical|exception|(?:(?:sample|example) \S+ )?(?:failed|died|crashed))\b.*:[ '\"]"
)
_NONE_OF_IT = re.compile(
    rb"(?i)(?:[ _](?:count|events?|errors?|steps|total)['\"]?[ :=]+|['\"]? ?[:=] *)(?:0|false|null)\b(?![.:]\d| ?<)"
    rb"| ?-> ?\d"
)
_BEST_SO_FAR = re.compile(rb"(?i)\b(?:best[_ /]|lowest[_ /]|min_)(?:\w+[_ /])?$")
_METRIC = re.compile(rb"[\w.]+Error: +(?:tensor\()?-?\d+\.\d+(?![\d.]| [A-Za-z]+ )")
_NOT_FROM_SHELL = re.compile(rb"[A-Za-z]: Killed\n|\n\S+\n\S+\nKilled\n\S+\n")
_LOW_LEVEL = re.compile(rb"\b(?:INFO|DEBUG|WARNING|(?<!NCCL )WARN|\w*Warning)\b|\[[IW]\d* |^ ?[IW]\d{4} ")
_RECOVERY = re.compile(
    rb"(?i)\b(?:retry(?:ing|(?! count))|skipp(?:ing|ed)|ignor(?:ing|ed)|falling back|continuing|recover(?:ing|ed)"
    rb"|trying (?:batch|again))\b"
)


@dataclass
class Line:
    """The line of ``text`` in which ``text[start:end]`` stands."""

    text: bytes
    start: int
    end: int

    @cached_property
    def lead(self) -> bytes:
        """What stands before the match."""
        begin = max(self.text.rfind(b"\n", max(0, self.start - 300), self.start + 1) + 1, self.start - 300, 0)
        for boundary in _LINE_START.finditer(self.text, begin, self.start):
            begin = boundary.end() if boundary[0].startswith((b"it/s", b"s/it")) else boundary.start()
        return self.text[begin : self.start]

    @cached_property
    def rest(self) -> bytes:
        """The match, and what follows it."""
        end = self.end - self.text.endswith(b"\n", 0, self.end)
        boundary = _NEXT_LINE.search(self.text, end, end + 700)
        return self.text[self.start : boundary.start() if boundary else end + 700]

    @property
    def stop(self) -> int:
        """Where the line ends, or the match if no line break is near."""
        return max(self.text.find(b"\n", self.end - 1, self.end + 300), self.end)

    @property
    def quote(self) -> str:
        lead = self.lead
        if lead.startswith((b'File "', b"Traceback")) or len(lead) >= 300:  # the line's true start is lost
            lead = lead[next(re.finditer(rb"[\w.]*(?:Error|Exception): |\S*$", lead)).start() :]
        return " ".join((lead + self.rest).decode(errors="replace").split()).removeprefix("| ")

    @property
    def message(self) -> str:
        """The match and the lines after it, up to the next traceback, since an error's message may have many."""
        following = self.text[self.start : self.end + 1000]
        return following.partition(TRACEBACK)[0].partition(b'File "')[0].decode(errors="replace")

    @property
    def match(self) -> str:
        return self.text[self.start : self.end].decode(errors="replace")

    @property
    def innermost_frame(self) -> str | None:
        """The last call of the traceback above, among the lines with this line's prefix."""
        prefix = re.escape(self.lead.strip()) if self._starts_line else b""
        before = self.text[max(0, self.start - 1500) : self.start]
        frames = re.findall(prefix + rb' *File "([^"\n]{1,300})", line (\d+), in (\S{1,100})', before)
        return (b"%s:%s in %s" % frames[-1]).decode(errors="replace") if frames else None

    def rank(self, trust_labels: bool) -> int | None:
        tag = _RANK.search(self.lead)
        if not tag and trust_labels:
            tag = _LABEL.match(self.lead) or _SPAWNED.search(self.text, max(0, self.start - REACH), self.start)
        return int(tag[tag.lastindex or 0]) if tag else None

    @property
    def is_uncaught(self) -> bool:
        """torch puts ``[rank0]: `` before the traceback that ends a process, and before no other."""
        return bool(re.match(rb"\[rank\d+\]: +[\w.]*(?:Error|Exception)\b", self.lead + self.rest[:100]))

    @property
    def is_thrown(self) -> bool:
        """Whether it stands under a traceback, plain or in rich's box, or is native code's last word."""
        before = self.text[max(0, self.start - 1500) : self.start]
        is_under_box = "╯".encode() in before[-300:]
        is_under_frames = self._starts_line and b'File "' in before
        return self._is_raised or is_under_frames or is_under_box or bool(_NATIVE_ERROR.search(self.lead))

    @property
    def ends_traceback(self) -> bool:
        """Whether an exception's name stands where Python prints it, and not in a sentence or in source code."""
        if self._starts_line:
            return True
        before = self.text[max(0, self.start - 1500) : self.start]
        after_frames = b'File "' in before or TRACEBACK in before
        is_loud = _LOUD.search(self.lead) is not None
        return (after_frames or is_loud) and not self.lead.endswith((b"except ", b"raise ", b"(", b"'", b'"'))

    @property
    def is_mention(self) -> bool:
        """Whether the line only speaks of the failure, as a tip, a line of code or a training sample does."""
        if self._is_raised:
            return False
        if report := _REPORT.search(self.lead):  # as in "Error on sample 7: ", where only what follows can hedge
            before = self.lead[: report.start()]
            if not _HEDGE.search(before) and not _CODE.search(before):
                return bool(_HEDGE.search(self.lead, report.end()))
        return bool(_HEDGE.search(self._tone) or _CODE.search(self._tone))

    @property
    def is_measurement(self) -> bool:
        """Whether the match is a name with a harmless value: a metric, a best so far, a count of 0 or a false flag."""
        is_value = _NONE_OF_IT.match(self.text, self.end) or _METRIC.match(self.rest) or _BEST_SO_FAR.search(self.lead)
        return bool(is_value) and not self._is_raised

    @property
    def is_from_shell(self) -> bool:
        """Whether a lone ``Killed`` is the shell's, and not a label or an entry in a list of words."""
        around = self.text[max(0, self.start - 60) : self.end + 30]
        return "Killed" in self.match and not _NOT_FROM_SHELL.search(around)

    @property
    def is_low_level(self) -> bool:
        """Whether it is logged as a warning or less. Where lines were joined, the level may be an earlier line's."""
        if not _LOW_LEVEL.search(self._tone) or self._is_raised:
            return False
        _, line_break, earlier = self.text[max(0, self.start - 1000) : self.start - len(self.lead)].rpartition(b"\n")
        return bool(line_break) and not _LOW_LEVEL.search(earlier)

    @property
    def is_handled(self) -> bool:
        """Whether the line, the next one, or the one that introduces its traceback says that the program goes on."""
        if not self._is_raised:
            next_line = self.text[self.stop : self.stop + 100].lstrip().partition(b"\n")[0]
            return bool(_RECOVERY.search(self._tone + self.rest[:200])) or b"Retrying" in next_line
        header = self.text.rfind(TRACEBACK, max(0, self.start - REACH), self.start)
        introduction = b"".join(self.text[max(0, header - 300) : max(0, header)].splitlines()[-2:])
        return b"Exception ignored" in introduction or b"Logging error" in introduction

    @cached_property
    def _starts_line(self) -> bool:
        """Whether only launchers' prefixes and time stamps come before the match."""
        return not re.search(rb"[A-Za-z]", _PREFIXES.sub(b"", self.lead))

    @cached_property
    def _tone(self) -> bytes:
        """The lead from its last loud word on, since what is before that may be an earlier line."""
        return _LOUD.split(self.lead)[-1]

    @cached_property
    def _is_raised(self) -> bool:
        """Whether the match is part of the message under a traceback."""
        name = re.search(rb"[\w.]{0,100}(?:Error|Exception):", self.lead + self.rest[:100])
        if name is None:
            return False
        start = self.start - len(self.lead) + name.start()
        before = self.text[max(0, start - 1500) : start]
        return b'File "' in before and not before.endswith((b"'", b'"'))


def exception_under(text: bytes, header: int) -> int | None:
    """Where the exception's name stands in the traceback at ``header``, whatever it is called."""
    prefix = text[text.rfind(b"\n", max(0, header - 100), header) + 1 : header]
    if len(prefix) > 100:
        return None
    unindented = re.compile(b"\n" + re.escape(prefix) + rb"(?=\S)").search(text, header, header + REACH)
    if unindented and _EXCEPTION.match(text[unindented.end() : unindented.end() + 300].partition(b"\n")[0]):
        return unindented.end()
    return None
