"""The server, as each step of a session sees it."""

import os
from collections.abc import Callable
from dataclasses import dataclass

from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.server.directory import Directory, short_name
from flower_ppfl.core.protocol.server.enrolment import Enrolment
from flower_ppfl.core.protocol.server.link import Link, Transport
from flower_ppfl.core.protocol.server.training import Criterion, Training


@dataclass(frozen=True)
class SessionSettings:
    """What the user chose. Nodes see the part that becomes the session's `Terms`."""

    run_id: int
    reveal: m.Reveal
    min_cohort: int
    cipher: str
    key_bits: int
    patience: float
    timeout: float
    max_change: float | None = None
    keep_best: Criterion | None = None
    summing: bool = False
    wants_attachments: bool = False
    name_of: Callable[[bytes], str] = short_name


class Server:
    """All that the steps of one session share."""

    def __init__(self, settings: SessionSettings, transport: Transport, training: Training) -> None:
        key = training.key
        self.settings, self.transport, self.training = settings, transport, training
        self.terms = m.Terms(
            session=os.urandom(16),
            run_id=settings.run_id,
            summing=settings.summing,
            reveal=settings.reveal,
            min_cohort=settings.min_cohort,
            cipher=settings.cipher,
            key_bits=key.public.bits if key else settings.key_bits,
            start=training.start.id,
            max_change=settings.max_change,
        )
        self.link = Link(transport, self.terms, key.public if key else None)
        self.link.round = training.newest.round
        self.directory = Directory(
            self.link,
            settings.patience,
            settings.timeout,
            settings.name_of,
            settings.wants_attachments,
        )
        self.enrolment = Enrolment(self.directory)

    @property
    def hidden(self) -> bool:
        """Whether a round's model stays encrypted on the server."""
        return self.terms.reveal is not m.Reveal.EVERY_ROUND
