"""The file that says where the contracts are."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from flower_ppfl.chain.accounts import parse_address
from flower_ppfl.core import storage
from flower_ppfl.errors import ConfigError

FILE_NAME = "chain.json"

_KIND, _VERSION = "chain-config", 1


@dataclass(frozen=True, repr=False)
class ChainConfig:
    """A deployment. With no URL, it is on the embedded chain in the same folder."""

    chain_id: int
    root_registry: str
    reward_registry: str
    rpc: list[str]
    keystore: str | None = None
    first_block: int | None = None

    def save(self, path: Path) -> None:
        storage.write_document(path, _KIND, _VERSION, asdict(self))

    @classmethod
    def load(cls, path: Path) -> Self:
        document = {"keystore": None, "first_block": None} | storage.read_document(
            path, _KIND, _VERSION
        )
        match document:
            case {
                "chain_id": int(chain_id),
                "root_registry": roots,
                "reward_registry": rewards,
                "rpc": list(urls),
                "keystore": str() | None as keystore,
                "first_block": int() | None as first_block,
            } if 0 < chain_id < 2**64 and all(type(u) is str for u in urls):
                roots = parse_address(roots, f"root_registry in {path}")
                rewards = parse_address(rewards, f"reward_registry in {path}")
                return cls(chain_id, roots, rewards, urls, keystore, first_block)
        raise ConfigError(
            f"{path} needs chain_id and any first_block as numbers, root_registry and "
            "reward_registry (addresses) and rpc (a list of URLs). Correct it, or join again."
        )


def chosen_config(given: str | os.PathLike[str] | None) -> Path | None:
    """Return the config file that the caller or the environment names, if either does."""
    chosen = given or os.environ.get("FLOWER_PPFL_CHAIN")
    if not chosen:
        return None
    path = Path(chosen).expanduser().absolute()
    return path / FILE_NAME if path.is_dir() else path
