"""The global model as it passes between a session and the wrapped strategy."""

from functools import partial

from flwr.app import ArrayRecord

from flower_ppfl.core.protocol.messages import Phase, Reveal
from flower_ppfl.core.protocol.server.session import Session
from flower_ppfl.core.protocol.server.training import Snapshot
from flower_ppfl.errors import ConfigError, EncryptedModelError
from flower_ppfl.flower_records import to_record, view_arrays
from flower_ppfl.strategies.hidden import HiddenModel, hidden_arrays, is_whole, source_of

_REMEDIES = {
    Reveal.NEVER: (
        "The server cannot read the global model. Each node has saved it: call "
        'flower_ppfl.load_model() there. For the server to get it, pass reveal="final" for the '
        'last model, or reveal="every-round".'
    ),
    Reveal.FINAL: (
        "The server can read only the last model, once start() returns or num_rounds are done, and "
        'this is that of round {round}. To read every model, pass reveal="every-round". Updates '
        "stay hidden."
    ),
}
_BEST_REMEDY = (
    "With keep_best, the server reads only the best model, and only once start() has returned: it "
    "is in the result. This is the model of round {round}."
)


def altered_model() -> ConfigError:
    return ConfigError(
        "The strategy must send each node one message, with the newest global model as it was "
        "given. Put what differs between nodes in their config. To change the model or go back to "
        'an earlier one, pass reveal="every-round".'
    )


class ModelExchange:
    """Gives the strategy the training's model as an ArrayRecord, and checks what comes back."""

    def __init__(self, session: Session, num_rounds: float, initial: ArrayRecord) -> None:
        self._session, self._training, self._num_rounds = session, session.training, num_rounds
        self._reveal = session.server.terms.reveal
        self._keeps_best = session.server.settings.keep_best is not None
        self._revealed: ArrayRecord | None = None
        self._declined: set[int] = set()
        self.ended = False
        # The plain model that the session and the strategy last agreed on.
        self._plain: dict[str, bytes] | None = None if session.training.key else _data(initial)

    def newest(self) -> ArrayRecord:
        """Return the global model, or a stand-in where the server cannot read it."""
        snapshot = self._training.newest
        if snapshot.model.aggregate:
            return self._revealed or self.stand_in(snapshot)
        record = to_record(self._training.read() or {})
        self._plain = _data(record)
        return record

    def final(self) -> ArrayRecord:
        """Return the model that the run ended on, or a stand-in if the server may not read it."""
        snapshot = self._training.final
        arrays = self._training.read(snapshot)
        return self.stand_in(snapshot) if arrays is None else self._revealed or to_record(arrays)

    def stand_in(self, snapshot: Snapshot) -> ArrayRecord:
        return hidden_arrays(
            snapshot.model.layout, HiddenModel(partial(self._read, snapshot.round), snapshot.round)
        )

    def is_newest(self, record: ArrayRecord) -> bool:
        source = source_of(record)
        return source is not None and source.round == self._training.newest.round

    def can_read(self, server_round: int | None) -> bool:
        """Under "final", reading the last model reveals it."""
        last = self._training.final.round
        over = self.ended or (last >= self._num_rounds and not self._keeps_best)
        return self._reveal is Reveal.FINAL and server_round == last and over

    def aggregated(self, record: ArrayRecord | None) -> None:
        """Hear what the strategy made of a round that was unblinded."""
        if record is None:
            self._decline()
        else:
            self.sent(record, Phase.TRAIN)
            self._session.accept()

    def sent(self, record: ArrayRecord, phase: Phase) -> None:
        """Make the session's model the one that the strategy is using, or refuse it."""
        training, source = self._training, source_of(record)
        if source:
            if not is_whole(record, source):
                raise altered_model()
            if source.round in training.rejected.keys() - self._declined:
                return  # The nodes rejected this model, so the last good model takes its place.
            if source.round == training.good.round and phase is Phase.TRAIN:
                self._decline()
            newest = training.newest
            if (source.round, len(record)) != (newest.round, len(newest.model.layout.arrays)):
                raise altered_model()
        elif self._revealed and _data(record) == _data(self._revealed):
            return
        elif _data(record) != self._plain or training.mean is not None:
            self._session.accept(view_arrays(record))
            self._plain = _data(record)
        elif training.newest.model.aggregate:
            self._decline()
            if training.newest.model.aggregate:
                raise altered_model()

    def _decline(self) -> None:
        if declined := self._session.decline("the wrapped strategy declined the cohort"):
            self._declined.add(declined.number)

    def _read(self, server_round: int) -> ArrayRecord:
        if not self.can_read(server_round):
            early = self._keeps_best and self._reveal is Reveal.FINAL
            remedy = _BEST_REMEDY if early else _REMEDIES[self._reveal]
            raise EncryptedModelError(remedy.format(round=server_round))
        if self._revealed is None:
            self._revealed = to_record(self._session.reveal())
        return self._revealed


def _data(record: ArrayRecord) -> dict[str, bytes]:
    """Comparing these costs nothing while the bytes are the same objects."""
    return {name: array.data for name, array in record.items()}
