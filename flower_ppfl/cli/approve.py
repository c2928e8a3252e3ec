"""``flower-ppfl approve``."""

import argparse
from collections.abc import Iterable
from pathlib import Path

from flower_ppfl.cli.options import add_node_option
from flower_ppfl.core import storage
from flower_ppfl.errors import ConfigError
from flower_ppfl.supernode.approvals import MAX_KEPT, Approvals
from flower_ppfl.supernode.fab import MAX_BYTES, App, hash_of, read_app
from flower_ppfl.supernode.refusals import HASH


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Approvals bind only a node that is started with: flower-ppfl supernode"
    parser.add_argument(
        "app", nargs="?", metavar="APP", help="an app's folder, its FAB, or a refused app's hash"
    )
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--show", action="store_true", help="only show what the app holds")
    action.add_argument("--revoke", action="store_true", help="take back the app's approval")
    action.add_argument("--list", action="store_true", help="list approved and refused apps")
    add_node_option(parser)


def run(args: argparse.Namespace) -> int:
    approvals = Approvals(args.node)
    if args.list == bool(args.app):
        raise ConfigError("Give either an app (its folder, its FAB or its hash) or --list.")
    if args.list:
        _list(approvals)
    elif args.revoke:
        fab_hash = args.app if HASH.fullmatch(args.app) else hash_of(_fab(args.app, approvals))
        name = approvals.revoke(fab_hash).name
        _print(f"Revoked {name!r}, {fab_hash}. The node refuses its next message.")
    else:
        app = read_app(_fab(args.app, approvals))
        _show(app)
        if HASH.fullmatch(args.app):
            _print(f"To read its code, unzip {approvals.kept_path(args.app)}")
        if not args.show:
            approvals.approve(app)
        state = "Approved" if app.fab_hash in approvals.read() else "Not approved"
        _print(f"{state} for the node in {approvals.node}.")
    return 0


def _fab(app: str, approvals: Approvals) -> bytes:
    if HASH.fullmatch(app):
        path = approvals.kept_path(app)
        if not path.exists():
            raise ConfigError(
                f"The node in {approvals.node} keeps no refused app of that hash; it keeps the "
                f"last {MAX_KEPT}. Check --node, or give the app's folder or FAB."
            )
        if hash_of(fab := path.read_bytes()) != app:
            raise storage.damaged(path, "refused app")
        return fab
    path = Path(app).expanduser()
    if path.is_dir():
        # Flower takes a second to load, which revoking should not wait for.
        from flower_ppfl.supernode.flower_internals import build_fab

        return build_fab(path)
    if not path.is_file():
        raise ConfigError(f"{app!r} is not an app's folder, a FAB, or all 64 digits of a hash.")
    with path.open("rb") as file:
        return file.read(MAX_BYTES + 1)


def _show(app: App) -> None:
    _print(f"App: {app}")
    _print(f"Hash: {app.fab_hash}")
    _print(f"ClientApp: {app.client_app}")
    _section("Files", (f"{name} ({size:,} bytes)" for name, size in app.files.items()))
    _section("Dependencies, which you install and approval does not cover", app.dependencies)
    _section(
        "Run config, where whoever starts a run can set any value",
        (f"{key} = {value!r}" for key, value in app.run_config.items()),
    )


def _list(approvals: Approvals) -> None:
    approved = approvals.read()
    _section(
        f"Approved for the node in {approvals.node}",
        (f"{h}  {a.approved_at}  {a.name!r}, version {a.version!r}" for h, a in approved.items()),
    )
    refused = [path for path in approvals.kept() if path.stem not in approved]
    _section("Refused", (f"{path.stem}  {read_app(path.read_bytes())}" for path in refused))


def _section(title: str, lines: Iterable[str]) -> None:
    _print(f"{title}:")
    for line in list(lines) or ["none"]:
        _print(f"  {line}")


def _print(line: str) -> None:
    """An app's text must not start a line of its own, or steer the terminal."""
    print("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line))
