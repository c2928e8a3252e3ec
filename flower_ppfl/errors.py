"""The errors that flower-ppfl raises. Each message names the cause and the remedy."""

__all__ = [
    "BudgetError",
    "ConfigError",
    "DataError",
    "EncryptedModelError",
    "HiddenValueError",
    "MalformedError",
    "PpflError",
    "StorageError",
    "TrainingError",
    "VerificationError",
]


class PpflError(Exception):
    """Base of every error that flower-ppfl raises on purpose."""


class ConfigError(PpflError, ValueError):
    """An option, a config file or a combination of them cannot work."""


class DataError(PpflError, ValueError):
    """The user's arrays, records or files cannot be used as they are."""


class StorageError(PpflError):
    """A stored file is missing, damaged or from a newer release."""


class MalformedError(PpflError):
    """Bytes from a peer do not have the form that the protocol demands."""


class VerificationError(PpflError):
    """A signature, a ciphertext or a sum failed its check."""


class BudgetError(PpflError):
    """A release would spend more privacy than the run or the node's operator allows."""


class BudgetSpentError(BudgetError):
    """No later round can be paid for either."""


class TrainingError(PpflError):
    """A run cannot start or go on."""


class HiddenValueError(PpflError):
    """The server's code read something that no node gives it."""


class EncryptedModelError(HiddenValueError):
    """The server's encrypted model was used as if it were plain."""
