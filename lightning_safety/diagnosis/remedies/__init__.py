"""What solved each known failure, by cause and then by the phrases that show it, in the notation of ``LogSignature``.

The first entry of a cause that matches counts, so the particular stands before the general. Only the text of a failure
is searched, never a whole log: an entry costs no time, and cannot make a finding out of a healthy run.
"""

from lightning_safety.diagnosis.evidence import Weight
from lightning_safety.diagnosis.logs.phrases import Catalogue, LogSignature
from lightning_safety.diagnosis.remedies import cluster, devices, installation, loading, training

REMEDIES = {
    LogSignature(phrase, cause, Weight.CLUE): remedy
    for topic in (cluster, devices, installation, loading, training)
    for cause, table in topic.REMEDIES.items()
    for phrases, remedy in table.items()
    for phrase in phrases
}
_CATALOGUE = Catalogue(list(REMEDIES))


def remedy_for(cause: str, text: str) -> str | None:
    """The remedy for a failure of this cause that says ``text``, if one is known."""
    return next((REMEDIES[found] for found in _CATALOGUE.found_in(text) if found.cause == cause), None)
