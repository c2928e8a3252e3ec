"""What can go wrong on the way to a contract."""

from flower_ppfl.errors import PpflError


class ChainError(PpflError):
    """The chain did not do what was asked."""


class UnreachableError(ChainError):
    """No chain node gave a usable answer."""


class RateLimitError(UnreachableError):
    """A chain node wants fewer requests."""


class SlowNodeError(UnreachableError):
    """A chain node took too long over a request, and may manage a smaller one."""

    def __init__(self, message: str, method: str) -> None:
        super().__init__(message)
        self.method = method


class RevertError(ChainError):
    """A contract refused a call, or a transaction was mined and failed."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name
        """The name of the contract's error, if it is known."""


class DisplacedError(ChainError):
    """Another transaction took this one's nonce, so it cannot be mined."""


class RefusalError(ChainError):
    """A chain node answered a request with an error."""

    def __init__(self, method: str, reason: str, data: bytes = b"") -> None:
        super().__init__(f"The chain node refused {method}: {reason}")
        self.reason = reason
        self.data = data
        """What a contract reverted with, if one did."""
        self.reverted = bool(data) or "revert" in reason.lower()
