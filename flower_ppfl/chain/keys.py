"""The key that pays for gas: where it comes from, and its signature on a transaction."""

import json
import os
from pathlib import Path

import eth_account

from flower_ppfl.chain.accounts import Signer
from flower_ppfl.errors import ConfigError

KEY_VARIABLE = "FLOWER_PPFL_PRIVATE_KEY"
PASSWORD_VARIABLE = "FLOWER_PPFL_KEYSTORE_PASSWORD"


def load_key(keystore: Path | None) -> Signer | None:
    """Return the key in the environment, or else in a keystore file, if there is either."""
    if text := os.environ.get(KEY_VARIABLE):
        try:
            return Signer(bytes.fromhex(text.strip().lower().removeprefix("0x")))
        except ValueError:
            raise ConfigError(f"{KEY_VARIABLE} must be a private key of 64 hex digits.") from None
    return load_keystore(keystore) if keystore else None


def load_keystore(keystore: Path) -> Signer:
    if PASSWORD_VARIABLE not in os.environ:
        raise ConfigError(f"Set {PASSWORD_VARIABLE} to the password of {keystore}.")
    try:
        encrypted = json.loads(keystore.read_bytes())
        return Signer(bytes(eth_account.Account.decrypt(encrypted, os.environ[PASSWORD_VARIABLE])))
    except OSError as error:
        raise ConfigError(f"Cannot read {keystore}: {error.strerror}. Check the path.") from None
    except (ValueError, KeyError, TypeError, AttributeError, NotImplementedError):
        raise ConfigError(
            f"Cannot open {keystore}. Check {PASSWORD_VARIABLE}, and that the file is an Ethereum "
            "keystore (version 3)."
        ) from None
