"""Changing one of torch's decorated functions for everybody who already holds it."""

from collections.abc import Callable
from functools import partial
from typing import Any


def replace_body(decorated: Any, around: Callable[..., Any]) -> None:
    """Have the innermost decorator call ``around(body, ...)`` in place of the body. A second call does nothing.

    Rebinding the name would miss ``from ... import``, and the copies of an optimizer's ``step`` that torch gives to
    each subclass and scheduler. It would also put ``around`` outside the optimizer's hooks.
    """
    while hasattr(decorated.__wrapped__, "__wrapped__"):
        decorated = decorated.__wrapped__
    for cell in decorated.__closure__:
        if cell.cell_contents is decorated.__wrapped__:
            cell.cell_contents = partial(around, decorated.__wrapped__)
