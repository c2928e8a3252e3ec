"""The text of a SuperNode's error reply to an app that it does not run, as the server reads it."""

import re

HASH = re.compile("[0-9a-f]{64}")
REFUSED = "This node refused the app. Its log says why."
_NOT_APPROVED = (
    "This node's operator has not approved the app. They can, with: flower-ppfl approve "
)


def not_approved(fab_hash: str) -> str:
    return _NOT_APPROVED + fab_hash


def unapproved_hash(text: str) -> str | None:
    """Return the hash in a text that `not_approved` made. Any other text gives nothing."""
    rest = text.removeprefix(_NOT_APPROVED)
    return rest if rest != text and HASH.fullmatch(rest) else None
