"""The server's checkpoint of a training: the public key, and the models as the server holds them.

A manifest names the files that hold the models' bodies. Those are written first and removed last,
so a crash at any point leaves a whole checkpoint. It has a checksum, and each body's hash.
"""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from flower_ppfl.core import storage
from flower_ppfl.core.ciphers.paillier.keys import PublicKey
from flower_ppfl.core.ciphers.streams import digest
from flower_ppfl.core.protocol.messages import MAX_EVALUATIONS, Reveal
from flower_ppfl.core.protocol.models import GlobalModel, empty_model
from flower_ppfl.core.protocol.server.rounds import Contributor, Round, RoundState
from flower_ppfl.core.protocol.server.training import Evaluated, Key, Snapshot, Stage, Training
from flower_ppfl.errors import ConfigError, MalformedError, StorageError
from flower_ppfl.logs import logger

_VERSION = 3
MANIFEST = "checkpoint.json"
# Besides the starting model there are two aggregates, which may each be three times as large.
_ROOM = 7


class CheckpointStore:
    """One training's folder, which one run at a time may hold. Its name is known with the key."""

    def __init__(self, server_folder: Path, app: str) -> None:
        self._trainings, self._app = server_folder / "trainings", app
        self._folder: Path | None = None
        self._lock: FileLock | None = None
        self._unwritten: dict[GlobalModel, bytes] = {}
        # A new aggregate is sent at once, so it stays in memory until it is first asked for.
        self._unsent: dict[GlobalModel, bytes] = {}

    def release(self) -> None:
        if self._lock:
            self._lock.release()

    def put(self, model: GlobalModel, body: bytes) -> None:
        self._unsent = {model: body} if model.aggregate else {}
        if self._folder is None:
            storage.require_room(self._trainings, _ROOM * len(body))
            self._unwritten[model] = body
        elif not (path := self._path(model)).exists():
            with storage.atomic_file(path) as file:
                file.write(body)

    def body(self, model: GlobalModel) -> bytes:
        if model == empty_model():
            return b""
        if model in self._unsent:
            return self._unsent.pop(model)
        return self._unwritten[model] if self._folder is None else self._path(model).read_bytes()

    def save(self, training: Training) -> None:
        if (key := training.key) is None:
            return
        folder = self._folder or self._hold(key.id)
        while self._unwritten:
            self.put(*self._unwritten.popitem())
        candidate, pending = training.stored_candidate, training.pending
        best, evaluated = training.best, training.evaluated
        fields = {
            "app": self._app,
            "stage": key.stage.value,
            "key": key.public.to_bytes().hex(),
            "made_for": key.made_for,
            "start": training.start.frame.hex(),
            "good": _snapshot_fields(training.good),
            "candidate": candidate and pending and _snapshot_fields(candidate, pending.cohort),
            "groups": [[identity.hex() for identity in group] for group in training.groups],
            "best": best and _snapshot_fields(replace(best, state=None)),
            "final": training.final_id.hex(),
            "members": None if training.members is None else _hex(training.members),
            "evaluated": [evaluated.model_id.hex(), _hex(evaluated.cohort), evaluated.times],
            "verdicts": [
                [r.run_id, r.number, _cohort_fields(r.cohort), r.problem] for r in training.decided
            ],
        }
        fields["checksum"] = _checksum(fields)
        storage.write_document(folder / MANIFEST, "checkpoint", _VERSION, fields)
        with suppress(OSError):  # The checkpoint is whole without these steps.
            # It tells whose training this is, and how recent, even if the manifest is damaged.
            (folder / _app_marker(self._app)).touch(0o600)
            for path in set(folder.glob("*.body")) - set(map(self._path, training.models)):
                path.unlink()

    def load(self, training_id: str) -> Training:
        path = self._hold(training_id) / MANIFEST
        manifest = read_manifest(path)
        try:
            made_for = manifest["made_for"] and Reveal(manifest["made_for"])
            members, (model_id, cohort, times) = manifest["members"], manifest["evaluated"]
            good, best = (
                _snapshot(manifest["good"]),
                manifest["best"] and _snapshot(manifest["best"]),
            )
            training = Training(
                store=self,
                start=GlobalModel(bytes.fromhex(manifest["start"])),
                good=good,
                best=good if best and best.model == good.model else best,
                final_id=bytes.fromhex(manifest["final"]),
                candidate=manifest["candidate"] and _snapshot(manifest["candidate"]),
                members=None if members is None else set(map(bytes.fromhex, members)),
                pending=manifest["candidate"] and _unblinded(manifest["candidate"]),
                key=Key(
                    PublicKey.from_bytes(bytes.fromhex(manifest["key"])),
                    made_for,
                    Stage(manifest["stage"]),
                ),
                groups=[list(map(bytes.fromhex, group)) for group in manifest["groups"]],
                evaluated=Evaluated(
                    bytes.fromhex(model_id), frozenset(map(bytes.fromhex, cohort)), times
                ),
                decided=[_decided(*row) for row in manifest["verdicts"]],
            )
            models = [model for model in dict.fromkeys(training.models) if model.header]
        except (KeyError, TypeError, ValueError, AttributeError, MalformedError):
            raise storage.damaged(path, "checkpoint") from None
        sizes = []
        for model in models:
            try:
                model.require_intact(body := self.body(model))
                sizes.append(len(body))
            except (MalformedError, FileNotFoundError):
                raise storage.damaged(self._path(model), "checkpoint") from None
        storage.require_room(path.parent, max(sizes))
        return training

    def _hold(self, training_id: str) -> Path:
        folder = self._trainings / training_id
        self._lock = lock_training(folder)
        self._folder = folder
        storage.sweep(folder, "", 0)
        return folder

    def _path(self, model: GlobalModel) -> Path:
        assert self._folder is not None
        return self._folder / f"{model.id.hex()[:32]}.body"


def lock_training(folder: Path) -> FileLock:
    lock = FileLock(storage.private_folder(folder) / ".lock", timeout=0, mode=0o600)
    try:
        lock.acquire()
    except Timeout:
        raise StorageError(
            f"Another run is working on training {folder.name}. Stop it, or wait for it."
        ) from None
    except OSError:
        storage.require_room(folder)  # It names the cause and the remedy.
        raise
    return lock


def read_manifest(path: Path) -> dict[str, Any]:
    manifest = storage.read_document(path, "checkpoint", _VERSION, 2, 1)
    stated = manifest.pop("checksum", None)
    if (stated or manifest["version"] == _VERSION) and stated != _checksum(manifest):
        raise storage.damaged(path, "checkpoint")
    if manifest["version"] == 1:
        stage = Stage.FINISHED if manifest.get("finished") else Stage.OPEN
        manifest |= {"stage": stage.value, "made_for": None, "start": empty_model().frame.hex()}
        manifest |= {"groups": [], "evaluated": "", "verdicts": []}
    if manifest["version"] < _VERSION:
        evaluated: list[Any] = [manifest.get("evaluated"), [], MAX_EVALUATIONS]
        manifest |= {"best": None, "final": "", "members": None, "evaluated": evaluated}
    return manifest


def find_training(server_folder: Path, resume: bool | str, app: str) -> str | None:
    """Return the training that ``resume`` names: for True, the app's last if it is unfinished."""
    trainings = server_folder / "trainings"
    if isinstance(resume, str):
        if not re.fullmatch("[0-9a-f]{32}", resume) or not (trainings / resume / MANIFEST).exists():
            raise ConfigError(
                f"There is no checkpoint of training {resume!r} in {trainings}. Pass the id that "
                "the earlier run logged, and give this run the same FLOWER_PPFL_HOME."
            )
        return resume
    paths = trainings.glob(f"*/{MANIFEST}") if resume else ()
    for path in sorted(paths, key=_last_saved, reverse=True):
        markers = [marker.name for marker in path.parent.glob("*.app")]
        if markers and _app_marker(app) not in markers:
            continue
        try:
            manifest = read_manifest(path)
        except StorageError as error:
            if markers:
                raise
            logger.warning("Passing over a training of an unknown app. %s", error)
            continue
        newest = manifest.get("candidate") or manifest.get("good") or {}
        # A training without a round has nothing to go on from.
        if manifest.get("app") == app and newest.get("round") != 0:
            return path.parent.name if manifest.get("stage") == Stage.OPEN.value else None
    return None


def _checksum(manifest: dict[str, Any]) -> str:
    fields = {name: value for name, value in manifest.items() if name not in ("format", "version")}
    return digest("checkpoint", json.dumps(fields).encode()).hex()


def _hex(identities: Iterable[bytes]) -> list[str]:
    return sorted(identity.hex() for identity in identities)


def _last_saved(manifest: Path) -> int:
    return next(manifest.parent.glob("*.app"), manifest).stat().st_mtime_ns


def _app_marker(app: str) -> str:
    return f"{digest('app', app.encode()).hex()[:32]}.app"


def _snapshot_fields(snapshot: Snapshot, members: tuple[Contributor, ...] = ()) -> dict[str, Any]:
    cohort = _cohort_fields(members)
    return {
        "round": snapshot.round,
        "header": snapshot.model.frame.hex(),
        "cohort": cohort,
        "state": snapshot.state and snapshot.state.frame.hex(),
        "finished": snapshot.finished,
        "evaluation": dict(snapshot.evaluation),
    }


def _snapshot(fields: dict[str, Any]) -> Snapshot:
    model = GlobalModel(bytes.fromhex(fields["header"]))
    if model.round not in (0, fields["round"]):  # Older manifests have no checksum.
        raise ValueError
    state = GlobalModel(bytes.fromhex(frame)) if (frame := fields.get("state")) else None
    finished, evaluation = fields.get("finished", True), fields.get("evaluation", {})
    return Snapshot(int(fields["round"]), model, state, finished, evaluation)


def _unblinded(fields: dict[str, Any]) -> Round:
    snapshot = _snapshot(fields)
    if (header := snapshot.model.aggregate) is None:
        raise ValueError
    state, cohort = RoundState.UNBLINDED, _cohort(fields["cohort"])
    return Round(header.origin.run_id, snapshot.round, state, cohort, snapshot.model)


def _decided(run_id: int, number: int, cohort: list[list[Any]], problem: str) -> Round:
    state = RoundState.REJECTED if problem else RoundState.ACCEPTED
    return Round(run_id, number, state, _cohort(cohort), problem=problem)


def _cohort_fields(cohort: tuple[Contributor, ...]) -> list[list[Any]]:
    return [
        [c.node_id, c.identity.hex(), c.greeting.hex(), c.weight, c.attachment.hex()]
        for c in cohort
    ]


def _cohort(rows: list[list[Any]]) -> tuple[Contributor, ...]:
    return tuple(
        Contributor(
            node_id,
            bytes.fromhex(identity),
            bytes.fromhex(greeting),
            weight,
            bytes.fromhex(attachment),
        )
        for node_id, identity, greeting, weight, attachment in rows
    )
