"""Deciding whether a message may reach its app. Nothing that the SuperLink says is trusted."""

import shlex
from dataclasses import dataclass

from flower_ppfl.errors import DataError, PpflError
from flower_ppfl.logs import logger
from flower_ppfl.supernode import refusals
from flower_ppfl.supernode.approvals import Approvals
from flower_ppfl.supernode.fab import hash_of, read_app
from flower_ppfl.supernode.flower_internals import FOLDER_HASH_DIGITS, RunClaim


@dataclass(frozen=True)
class _Refusal:
    """Why a run is refused: what the server is told, and what the node's log says."""

    run_id: int
    reply: str
    explanation: str


class ApprovalCheck:
    """Is asked about every message, since an approval may be revoked in mid-run."""

    def __init__(self, approvals: Approvals) -> None:
        self._approvals = approvals
        self._installed: dict[str, str] = {}
        self._logged: _Refusal | None = None

    def __call__(self, run: RunClaim) -> str | None:
        """Return the text of the error reply, or None if the app may run."""
        try:
            refusal = self._refusal(run)
        except (PpflError, OSError) as error:
            refusal = _Refusal(run.run_id, refusals.REFUSED, str(error))
        if refusal and refusal != self._logged:
            logger.warning("Refusing run %d. %s", run.run_id, refusal.explanation)
        self._logged = refusal
        return refusal.reply if refusal else None

    def _refusal(self, run: RunClaim) -> _Refusal | None:
        # Flower loads the FAB and the folder that the run names, whichever FAB came with it.
        fab_hash = hash_of(run.fab)
        if run.fab_hashes != {fab_hash} or run.claimed_run_id != run.run_id:
            raise DataError("The SuperLink sent another FAB or run than the one that it named.")
        app = read_app(run.fab)
        if (run.name, run.version) != (app.name, app.version):
            raise DataError(f"The SuperLink gave it another name or version than its app's, {app}.")
        if run.is_agent:
            raise DataError("It is an AgentApp, and this node runs only ClientApps.")
        if fab_hash not in self._approvals.read():
            if not self._approvals.kept_path(fab_hash).exists():
                self._approvals.keep(run.fab)
            node = shlex.quote(str(self._approvals.node))
            command = f"flower-ppfl approve {fab_hash} --node {node}"
            return _Refusal(
                run.run_id,
                refusals.not_approved(fab_hash),
                f"Its app is not approved: {app}, hash {fab_hash}.\n"
                f"To see what it holds: {command} --show\nTo approve it: {command}",
            )
        # Flower reuses an app's folder, whose name has too few digits to tell two FABs apart.
        if self._installed.setdefault(fab_hash[:FOLDER_HASH_DIGITS], fab_hash) != fab_hash:
            raise DataError(
                f"The hash of {app} begins like that of another app that has run here, whose code "
                "Flower might load. Restart this SuperNode."
            )
        return None
