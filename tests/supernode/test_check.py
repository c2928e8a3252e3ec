"""The SuperNode's check, in Flower's own loop, against a SuperLink that may lie."""

import re
import shlex
from importlib import import_module
from importlib.metadata import version
from types import SimpleNamespace
from unittest import mock

import pytest
from filelock import FileLock
from flwr.app import Message, RecordDict

from flower_ppfl.cli import main
from flower_ppfl.core import storage
from flower_ppfl.flower_internals import enter_run, set_message_id
from flower_ppfl.supernode import flower_internals, refusals
from flower_ppfl.supernode.approvals import Approvals
from flower_ppfl.supernode.check import ApprovalCheck
from flower_ppfl.supernode.fab import hash_of, read_app
from tests.supernode.fabs import fab

IS_OLDER = tuple(map(int, version("flwr").split(".")[:2])) < (1, 42)
needs_the_check = pytest.mark.skipif(IS_OLDER, reason="the command refuses to start on this Flower")
GOOD, CHANGED = fab(), fab(code="import os")


class Node:
    """Flower's step that takes a message in, behind the check. The SuperLink is ours."""

    def __init__(self, folder):
        self.loop = import_module("flwr.supernode.start_client_internal")
        self.store = import_module("flwr.supercore.object_store").ObjectStoreFactory()
        self.state = self.loop.NodeStateFactory(objectstore_factory=self.store).state()
        self.state.set_node_id(5)
        self.approvals = Approvals(folder)
        self.approvals.approve(read_app(GOOD))
        self.inbox, self.replies, self.confirm = [], [], mock.Mock()
        superlink = (
            *(5, lambda: self.inbox.pop() if self.inbox else None, self._send),
            *(lambda _: self.run, lambda *_: self.fab, mock.Mock()),
            *(mock.Mock(), self.confirm),
        )
        check = ApprovalCheck(self.approvals)
        self.connection = flower_internals.CheckedConnection(superlink, check).for_flower()

    def _send(self, reply, tree, seconds):
        self.replies.append(reply.error.reason)
        return set(), ""

    def starts(self, content, *, run=1, hash_str=None, **claims):
        """Send a message, and tell whether Flower made a task of it."""
        enter_run(run)
        message = Message(RecordDict(), 5, "train")
        set_message_id(message, message.object_id)
        objects = self.loop.get_all_nested_objects(message)
        self.fab = self.loop.Fab(hash_str or hash_of(content), content, {})
        self.run = self.loop.Run.create_empty(run)
        honest = {"fab_id": "us/toy", "fab_version": "1.0", "fab_hash": hash_of(content)}
        vars(self.run).update(honest | claims)
        self.inbox.append((message, self.loop.get_object_tree(message)))
        _, receive, _, get_run, get_fab, _, _, confirm = self.connection
        before = len(self.state.get_tasks())
        self.loop._pull_and_store_message(
            *(self.state, self.store.store(), {}, receive, get_run, get_fab),
            *(lambda _, name: objects[name].deflate(), confirm, None),
        )
        return len(self.state.get_tasks()) > before


@pytest.fixture
def node(tmp_path):
    if IS_OLDER:
        pytest.skip("the command refuses to start on this Flower")
    return Node(tmp_path / "a node's folder")


def test_flower_never_sees_an_unapproved_app_and_the_logs_command_approves_it(node, caplog):
    assert not node.starts(CHANGED)
    assert not node.starts(CHANGED)
    node.confirm.assert_not_called()
    assert node.state.get_run(1) is node.state.get_fab(hash_of(CHANGED)) is None
    assert list(map(refusals.unapproved_hash, node.replies)) == [hash_of(CHANGED)] * 2
    assert f"'us/toy', version '1.0', hash {hash_of(CHANGED)}" in caplog.text
    [command] = re.findall("To approve it: flower-ppfl (.*)", caplog.text)
    assert main(shlex.split(command)) == 0
    assert node.starts(CHANGED)


def test_revoking_stops_the_next_message_of_a_run(node):
    assert node.starts(GOOD)
    node.approvals.revoke(hash_of(GOOD))
    node.approvals.approve(read_app(CHANGED))
    assert not node.starts(GOOD)
    assert not node.starts(CHANGED), "Flower would run the FAB that it already has for this run"
    assert node.starts(CHANGED, run=2)


@pytest.mark.parametrize(
    ("content", "claims"),
    [
        (CHANGED, {"fab_hash": hash_of(GOOD), "hash_str": hash_of(GOOD)}),
        (GOOD, {"fab_hash": hash_of(CHANGED)}),
        (GOOD, {"hash_str": hash_of(CHANGED)}),
        (GOOD, {"fab_id": "us/other\nforged line"}),
        (GOOD, {"fab_version": "1.0/../../elsewhere"}),
        (GOOD, {"run_id": 2}),
        (GOOD, {"primary_task_type": "flwr-agentapp"}),
        (b"no zip file", {}),
    ],
    ids=range(8),
)
def test_a_superlink_that_lies_starts_nothing(content, claims, node, caplog):
    assert not node.starts(content, **claims)
    assert node.replies == [refusals.REFUSED]
    assert "Refusing run 1" in caplog.text
    assert "forged" not in caplog.text
    assert node.starts(GOOD, run=3)


def test_damaged_approvals_approve_nothing(node, caplog):
    assert node.starts(GOOD)
    (node.approvals.node / "approvals.json").write_text("{")
    assert not node.starts(GOOD)
    assert "is damaged" in caplog.text


def test_two_apps_never_share_an_install_folder(node, monkeypatch):
    monkeypatch.setattr("flower_ppfl.supernode.check.FOLDER_HASH_DIGITS", 0)
    node.approvals.approve(read_app(CHANGED))
    assert node.starts(GOOD)
    assert not node.starts(CHANGED, run=2)


@pytest.fixture
def flower(monkeypatch):
    """Stands in for Flower's command once `run_supernode` calls it."""
    command = import_module("flwr.supernode.cli.flower_supernode")
    loop = import_module("flwr.supernode.start_client_internal")
    started, run = mock.Mock(), flower_internals.run_supernode

    def run_supernode(*arguments):
        with mock.patch.object(command, "flower_supernode", started):
            run(*arguments)

    monkeypatch.setattr(flower_internals, "run_supernode", run_supernode)
    monkeypatch.setattr(loop, "_init_connection", loop._init_connection)
    monkeypatch.setattr("sys.argv", ["flower-ppfl"])
    monkeypatch.setenv("FLWR_HOME", "elsewhere")
    return SimpleNamespace(started=started, loop=loop, connect=loop._init_connection)


def test_it_places_the_check_in_this_flower_or_refuses_to_start(flower, capsys):
    status = main(["supernode", "--insecure"])
    if IS_OLDER:
        assert (status, flower.started.called) == (2, False)
        assert f"cannot be placed in Flower {version('flwr')}" in capsys.readouterr().err
    else:
        assert (status, flower.started.called) == (0, True)
        assert flower.loop._init_connection is not flower.connect


@needs_the_check
@pytest.mark.parametrize("name", ["_init_connection", "start_client_internal", "TaskType"])
def test_a_flower_of_another_shape_is_refused(name, flower, monkeypatch, capsys):
    monkeypatch.setattr(flower.loop, name, lambda: None)
    assert (main(["supernode", "--insecure"]), flower.started.called) == (2, False)
    assert "cannot be placed" in capsys.readouterr().err


@needs_the_check
@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("--isolation process", "--isolation"),
        ("--isol=process", "--isolation"),
        ("--allow-runtime-dependency-installation", "--allow-runtime"),
        ("--host 0.0.0.0", "--host"),
        ("--node-config a=b", "--node-config"),
    ],
)
def test_an_option_that_would_bypass_the_check_is_refused(options, named, flower, capsys):
    assert (main(["supernode", "--insecure", *options.split()]), flower.started.called) == (
        2,
        False,
    )
    assert named in capsys.readouterr().err


@needs_the_check
def test_apps_are_installed_in_an_emptied_folder_of_this_supernodes_own(flower, capsys):
    home = storage.node_folder({"partition-id": 4}) / "approved-apps"
    (home / "apps" / "left-over").mkdir(parents=True)
    arguments = ["supernode", "--insecure", "--node-config", "partition-id=4"]
    with FileLock(home / ".lock"):
        assert main(arguments) == 2
    assert "Another SuperNode" in capsys.readouterr().err
    assert main(arguments) == 0
    folder = import_module("flwr.common.config").get_project_dir("us/toy", "1.0", hash_of(GOOD))
    assert folder.parent == home / "apps"
    assert not folder.parent.exists()
