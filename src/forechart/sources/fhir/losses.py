"""Count the resources that record something, but that the reader could not use as they were written."""

from forechart.timeline import Ledger
from forechart.timeline.ledger import NO_START, TableAccount

MODIFIED = "a modifier extension, which may change its meaning"
NO_SUBJECT = "no subject"
UNKNOWN_SUBJECT = "a subject that is no patient, or cannot be found"
NO_KNOWN_TIME = "no time at which it was known"
NO_CODE = "no code or value"
NEVER_KNOWN = "do not say when they were entered: never known to a model"

_MIN_FRACTION_LOST = 0.1


def losses(account: TableAccount) -> tuple[dict[str, int], int]:
    """Return how many resources of one type were lost, by the cause, and how many were read."""
    causes = (MODIFIED, NO_SUBJECT, UNKNOWN_SUBJECT, NO_KNOWN_TIME, NO_START, NO_CODE)
    lost = {cause: account.dropped.get(cause, 0) for cause in causes}
    never_known = account.remarks.get(NEVER_KNOWN, 0)
    lost[NO_KNOWN_TIME] += never_known
    return {cause: count for cause, count in lost.items() if count}, account.kept - never_known


def types_with_many_losses(ledger: Ledger) -> list[str]:
    """Return the resource types of which an export lost a tenth or more."""
    lost = {name: sum(losses(account)[0].values()) for name, account in ledger.tables.items()}
    return sorted(
        name for name, count in lost.items() if count >= max(1, _MIN_FRACTION_LOST * ledger.tables[name].read)
    )
