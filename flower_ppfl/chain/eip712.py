"""The typed data (EIP-712) that the contracts check signatures over."""

from flower_ppfl.chain.accounts import keccak256

_DOMAIN = "EIP712Domain(string name,string version,uint256 chainId,address verifyingContract)"


def hash_struct(declaration: str, *members: int | bytes) -> bytes:
    """Hash a struct whose members are integers, addresses or hashes."""
    words = (
        member.rjust(32, b"\0") if isinstance(member, bytes) else (member % 2**256).to_bytes(32)
        for member in members
    )
    return keccak256(keccak256(declaration.encode()) + b"".join(words))


def digest(name: str, version: str, chain_id: int, contract: bytes, struct_hash: bytes) -> bytes:
    """Return what is signed, which holds for one contract on one chain."""
    labels = keccak256(name.encode()), keccak256(version.encode())
    return keccak256(b"\x19\x01" + hash_struct(_DOMAIN, *labels, chain_id, contract) + struct_hash)
