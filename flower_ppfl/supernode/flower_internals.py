"""All that the SuperNode's check relies on in Flower and that Flower does not export.

The check sits in the SuperNode's one connection to the SuperLink. Flower's own code is handed only
messages that have passed it, and only the run and the FAB with which they passed.
"""

import argparse
import inspect
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

from flwr.app import Error, Message

from flower_ppfl.errors import ConfigError, DataError
from flower_ppfl.flower_internals import INVALID_FAB, set_message_id
from flower_ppfl.logs import logger

# An app is installed in a folder named by its id, its version and so many digits of its hash.
FOLDER_HASH_DIGITS = 8

_COMMAND = "flwr.supernode.cli.flower_supernode"
_LOOP = "flwr.supernode.start_client_internal"
# A setting that we do not know might be another way for code to reach the node.
_SETTINGS = {
    *("state_factory", "server_address", "node_config", "root_certificates", "insecure"),
    *("authentication_keys", "max_retries", "max_wait_time", "isolation", "runtime_api_address"),
    *("runtime_certificates", "runtime_root_certificates_path", "health_server_address"),
    *("trusted_entities", "superexec_auth_secret", "runtime_dependency_install"),
}


@dataclass(frozen=True)
class RunClaim:
    """What a SuperLink says of the run that a message belongs to."""

    run_id: int
    """The message's."""
    claimed_run_id: int
    name: str
    version: str
    fab_hashes: frozenset[str]
    """The run's, and the one that came with the FAB."""
    fab: bytes
    is_agent: bool


Check = Callable[[RunClaim], str | None]


@dataclass(frozen=True)
class SuperNodeOptions:
    """Those of ``flower-supernode``'s arguments that bear on the check."""

    node_config: dict[str, object]
    isolation: str
    installs_dependencies: bool
    host: str


class CheckedConnection:
    """Flower's connection to a SuperLink, which answers a refused message itself."""

    def __init__(self, connection: Sequence[Any], check: Check) -> None:
        self._connection, self._check = connection, check
        _, self._receive, self._send, self._get_run, self._get_fab, *rest = connection
        _, self._push_object, _ = rest
        # Flower asks about a run once, so later messages are checked against that same answer.
        self._passed: dict[int, tuple[Any, Any]] = {}
        self._contents: dict[bytes, bytes] = {}
        self._fetch = lru_cache(maxsize=4)(self._run_and_fab)

    def for_flower(self) -> tuple[Any, ...]:
        node_id, _, send, _, _, *rest = self._connection
        return node_id, self.receive, send, self.get_run, self.get_fab, *rest

    def receive(self) -> Any:
        while (received := self._receive()) is not None:
            run_id = received[0].metadata.run_id
            run, fab = self._passed.get(run_id) or self._fetch(run_id)
            hashes = frozenset({run.fab_hash, fab.hash_str})
            is_agent = run.primary_task_type == "flwr-agentapp"
            refusal = self._check(
                RunClaim(
                    run_id, run.run_id, run.fab_id, run.fab_version, hashes, fab.content, is_agent
                )
            )
            if refusal is None:
                fab.content = self._contents.setdefault(fab.content, fab.content)  # One copy.
                self._passed[run_id] = run, fab
                return received
            self._refuse(received[0], refusal)
        return None

    def get_run(self, run_id: int) -> Any:
        return self._passed[run_id][0]

    def get_fab(self, fab_hash: str, run_id: int) -> Any:
        return self._passed[run_id][1]

    def _run_and_fab(self, run_id: int) -> tuple[Any, Any]:
        run = self._get_run(run_id)
        return run, self._get_fab(run.fab_hash, run_id)

    def _refuse(self, message: Message, text: str) -> None:
        """Receipt is not confirmed: that would fail a server which is still uploading it."""
        from flwr.supercore.inflatable.inflatable_object import get_object_tree

        run_id = message.metadata.run_id
        try:
            reply = Message(Error(INVALID_FAB, text), reply_to=message)
            set_message_id(reply, reply.object_id)
            wanted, session = self._send(reply, get_object_tree(reply), 0.0)
            if reply.object_id in wanted:
                self._push_object(run_id, session, reply.object_id, reply.deflate())
        except Exception as error:  # As in Flower, a reply that fails does not stop the node.
            logger.error("The refusal of run %d was not sent: %r", run_id, error)


def build_fab(folder: Path) -> bytes:
    """Return the FAB that ``flwr run`` would send."""
    from flwr.cli.build import build_fab_from_disk

    try:
        return build_fab_from_disk(folder)
    except Exception as error:  # Its kinds of error differ between releases.
        raise DataError(f"Flower cannot build an app from {folder}: {str(error)!r}") from None


def require_known_flower() -> None:
    """Raise `ConfigError` unless the SuperNode has the shape that the check is made for."""
    try:
        known = _is_known(import_module(_COMMAND), import_module(_LOOP))
    except (ImportError, AttributeError):
        known = False
    if not known:
        raise ConfigError(
            f"The check for approved apps cannot be placed in Flower {version('flwr')}, so the "
            'SuperNode was not started. Run: pip install "flwr==1.42.*"'
        )


def _is_known(command: Any, loop: Any) -> bool:
    connection = tuple[
        int,
        Callable[[], tuple[Message, loop.ObjectTree] | None],
        Callable[[Message, loop.ObjectTree, float], tuple[set[str], str]],
        Callable[[int], loop.Run],
        Callable[[str, int], loop.Fab],
        Callable[[int, str], bytes],
        Callable[[int, str, str, bytes], None],
        Callable[[int, str], None],
    ]
    start, constants = loop.start_client_internal, import_module("flwr.common.constant")
    return (
        command.start_client_internal is start
        and "start_client_internal" in command.flower_supernode.__code__.co_names
        and "_init_connection" in start.__code__.co_names
        and inspect.signature(start).parameters.keys() == _SETTINGS
        and inspect.signature(loop._init_connection).return_annotation == Iterator[connection]
        and loop.TaskType.AGENT_APP == "flwr-agentapp"
        and (constants.FAB_HASH_TRUNCATION, constants.APP_DIR) == (FOLDER_HASH_DIGITS, "apps")
        and callable(command._parse_args_run_supernode)
    )


def parse_options(arguments: Sequence[str]) -> SuperNodeOptions:
    """Read them as Flower will. Like Flower, exit on ``--help`` or on an unknown one."""
    command = import_module(_COMMAND)
    parser: argparse.ArgumentParser = command._parse_args_run_supernode()
    parser.prog = "flower-ppfl supernode"
    args = parser.parse_args(arguments)
    try:
        node_config = command.parse_config_args([args.node_config] if args.node_config else None)
    except Exception as error:
        raise ConfigError(f"--node-config cannot be read: {error}") from None
    return SuperNodeOptions(node_config, args.isolation, args.runtime_dependency_install, args.host)


def run_supernode(arguments: Sequence[str], check: Check, flower_home: Path) -> None:
    """Become Flower's SuperNode. It installs apps in ``flower_home``, where none is left."""
    if (flower_home / "apps").exists():
        shutil.rmtree(flower_home / "apps")
    os.environ["FLWR_HOME"] = str(flower_home)
    loop: Any = import_module(_LOOP)
    connect = loop._init_connection

    @contextmanager
    def connect_with_check(*args: Any, **kwargs: Any) -> Iterator[tuple[Any, ...]]:
        with connect(*args, **kwargs) as connection:
            yield CheckedConnection(connection, check).for_flower()

    loop._init_connection = connect_with_check
    sys.argv[1:] = arguments
    import_module(_COMMAND).flower_supernode()
