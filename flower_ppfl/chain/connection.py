"""Opening a chain, and deploying the contracts on one."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from flower_ppfl.chain.accounts import Signer, node_account, parse_address
from flower_ppfl.chain.config import FILE_NAME, ChainConfig, chosen_config
from flower_ppfl.chain.errors import ChainError
from flower_ppfl.chain.keys import KEY_VARIABLE, load_key
from flower_ppfl.chain.node import ChainNode
from flower_ppfl.chain.rewards import RewardRegistry
from flower_ppfl.chain.roots import RootRegistry
from flower_ppfl.chain.rpc import RpcNode
from flower_ppfl.chain.sender import Sender
from flower_ppfl.core import storage
from flower_ppfl.errors import ConfigError, StorageError

_EVM_FILE = "evm.sqlite"
_EMBEDDED_CONFIG = Path("chain", FILE_NAME)


class Chain:
    """The two contracts of one deployment. Threads and processes may share it."""

    def __init__(self, path: Path) -> None:
        config = ChainConfig.load(path)
        self.path = path
        self.chain_id = config.chain_id
        self.embedded = not config.rpc
        self.node = (
            RpcNode(config.rpc, self.chain_id) if config.rpc else _stored_node(path, self.chain_id)
        )
        self.description = self.node.description
        self.roots = RootRegistry(self.node, config.root_registry, self.sender_for)
        self.rewards = RewardRegistry(self.node, config.reward_registry)
        self.rewards.first_block = config.first_block
        self._keystore = config.keystore

    def operator(self) -> Sender:
        """Return the sender for this machine's key, which administers and coordinates."""
        return Sender(self.node, _required(self._key))

    def sender_for(self, account: Signer) -> Sender:
        """Return the sender that relays what an account signed: this machine's, or its own."""
        return Sender(self.node, account if self.embedded else self._key or account)

    @cached_property
    def _key(self) -> Signer | None:
        if self.embedded:
            return node_account(self.path.parent, create=False)
        return load_key(
            self.path.parent / Path(self._keystore).expanduser() if self._keystore else None
        )


def open_chain(config: str | os.PathLike[str] | None = None, *, create: bool = True) -> Chain:
    """Open a chain, without contacting any node.

    Parameters
    ----------
    config : path, optional
        A chain config, or the folder that holds one. The default is ``$FLOWER_PPFL_CHAIN``, else
        what ``flower-ppfl chain deploy`` wrote, else the embedded chain.
    create : bool
        Whether to start the embedded chain if there is no chain yet.
    """
    if not ((path := find_config(config)) or create):
        raise ChainError(
            f"There is no chain in {storage.home()}: nothing was anchored or paid from here. "
            "To use another, give its config with --chain or FLOWER_PPFL_CHAIN."
        )
    return Chain(path or _create_embedded())


def find_config(config: str | os.PathLike[str] | None = None) -> Path | None:
    """Return the config that `open_chain` would use, or None if it would have to make a chain."""
    usual = default_config(), storage.home() / _EMBEDDED_CONFIG
    return chosen_config(config) or next(filter(Path.exists, usual), None)


def default_config() -> Path:
    return storage.home() / FILE_NAME


def deploy(urls: Sequence[str], keystore: Path | None, path: Path) -> Chain:
    """Deploy both contracts through these JSON-RPC nodes, and write the config to ``path``."""
    account = _required(_chosen_key(keystore))
    storage.private_folder(path.parent)
    _deploy(RpcNode(urls), account, urls, keystore).save(path)
    return Chain(path)


def join(
    registry: str, urls: Sequence[str], keystore: Path | None, path: Path, first_block: int | None
) -> Chain:
    """Write a config for an existing deployment, so that nobody need share their own URLs."""
    address = parse_address(registry, "The RewardRegistry's address")
    _chosen_key(keystore)
    node = RpcNode(urls)
    roots = parse_address(RewardRegistry(node, address).call("roots"))
    ChainConfig(node.chain_id, roots, address, [*urls], _stored_path(keystore), first_block).save(
        path
    )
    return Chain(path)


def _deploy(
    node: ChainNode, admin: Signer, urls: Sequence[str], keystore: Path | None
) -> ChainConfig:
    sender = Sender(node, admin)
    roots = parse_address(RootRegistry.deploy(sender, admin.address)["contractAddress"])
    mined = RewardRegistry.deploy(sender, admin.address, roots)
    rewards, first = parse_address(mined["contractAddress"]), mined["blockNumber"]
    return ChainConfig(node.chain_id, roots, rewards, [*urls], _stored_path(keystore), first)


def _chosen_key(keystore: Path | None) -> Signer | None:
    """Otherwise one key would get the roles, and the config would name the other."""
    if keystore and os.environ.get(KEY_VARIABLE):
        raise ConfigError(f"There are two keys. Leave out --keystore, or unset {KEY_VARIABLE}.")
    return load_key(keystore)


def _stored_path(keystore: Path | None) -> str | None:
    return str(keystore.absolute()) if keystore else None


def _create_embedded() -> Path:
    path = storage.home() / _EMBEDDED_CONFIG
    with storage.locked(path):
        if not path.exists():
            _deploy(_embedded(path.parent), node_account(path.parent), [], None).save(path)
    return path


def _stored_node(path: Path, chain_id: int) -> ChainNode:
    if (path.parent / _EVM_FILE).exists() and (node := _embedded(path.parent)).chain_id == chain_id:
        return node
    raise StorageError(
        f"{path} lists no URL, and the {_EVM_FILE} beside it is missing or holds another chain. "
        "Restore the whole folder from a backup."
    )


def _required(key: Signer | None) -> Signer:
    if key is None:
        raise ConfigError(
            f"This needs a key that can pay for gas. Set {KEY_VARIABLE}, or name a keystore file "
            "with --keystore when you run `flower-ppfl chain deploy` or `join`."
        )
    return key


def _embedded(folder: Path) -> ChainNode:
    # py-evm is slow to import, and only this chain needs it.
    from flower_ppfl.chain.embedded import EmbeddedNode

    return EmbeddedNode(folder / _EVM_FILE)
