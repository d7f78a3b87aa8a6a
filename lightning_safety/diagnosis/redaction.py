"""Keeping secrets and training text out of records, which people attach to bug reports."""

import os
import re
from collections.abc import Iterable

HIDDEN = "<hidden>"
_LONGEST = 2000
_SECRET_NAME = re.compile(r"(?i)TOKEN(?!IZER)|SECRET|PASS|KEY|CREDENTIAL|AUTH|COOKIE|WEBHOOK|DSN|PRIVATE")
_CREDENTIALS_IN_URL = re.compile(r"(?<=://)[^/\s@]+(?=@)|(?<=\w\?)\w+=[^\s'\"]+")
_QUOTED_SENTENCE = re.compile(r"""(?<![\w'"])(['"])(?=\w)(?:(?!\1)\S)+(?: (?:(?!\1)\S)+){4,}\1""")


def redact(message: str, texts: Iterable[str]) -> str:
    """An error's message without the environment's secrets, the batch's ``texts``, or any sentence that it quotes."""
    secrets = [value for name, value in os.environ.items() if _SECRET_NAME.search(name)]
    for private in sorted((text for text in (*secrets, *texts) if len(text) >= 6), key=len, reverse=True):
        message = message.replace(private, HIDDEN).replace(repr(private)[1:-1], HIDDEN)
    if len(message) > _LONGEST:  # a wrapped traceback says most at its end
        message = f"{message[: _LONGEST // 2]}\n...\n{message[-_LONGEST // 2 :]}"
    return _QUOTED_SENTENCE.sub(HIDDEN, _CREDENTIALS_IN_URL.sub(HIDDEN, message))
