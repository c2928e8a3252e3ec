// SPDX-License-Identifier: UNLICENSED
pragma solidity 0.8.39;

import {AccessControl} from "@openzeppelin/contracts/access/AccessControl.sol";
import {ECDSA} from "@openzeppelin/contracts/utils/cryptography/ECDSA.sol";
import {EIP712} from "@openzeppelin/contracts/utils/cryptography/EIP712.sol";
import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";
import {SafeCast} from "@openzeppelin/contracts/utils/math/SafeCast.sol";
import {Inclusion} from "./Inclusion.sol";

/// The Merkle roots of each organisation's records. Nobody can change or remove one.
///
/// An organisation signs its anchors and anyone may send them, so it needs no gas. The admin can
/// limit who may add anchors, and can do nothing to those that exist.
contract RootRegistry is AccessControl, EIP712 {
    /// `count` records from the period [start, end), in Unix seconds. `readings` is what they add
    /// to `recordCount`: a record may stand for many readings, or be of no use for training.
    struct Anchor {
        bytes32 root;
        int64 start;
        int64 end;
        uint64 count;
        uint64 readings;
    }

    /// What is known of a root, in one storage slot. `time` is that of the block that anchored it.
    struct Details {
        int40 start;
        int40 end;
        uint64 count;
        uint40 time;
        uint64 readings;
    }

    bytes32 public constant MEMBER_ROLE = keccak256("MEMBER_ROLE");

    bytes32 private constant ANCHOR_TYPE =
        keccak256("Anchor(bytes32 root,int64 start,int64 end,uint64 count,uint64 readings)");
    bytes32 private constant BATCH_TYPE = keccak256(
        "Batch(Anchor[] anchors)"
        "Anchor(bytes32 root,int64 start,int64 end,uint64 count,uint64 readings)"
    );

    bool private _membersOnly;
    mapping(address organisation => bytes32[]) private _roots;
    mapping(address organisation => mapping(bytes32 root => Details)) private _details;
    mapping(address organisation => uint256) private _records;

    event Anchored(
        address indexed organisation, bytes32 indexed root, int64 start, int64 end, uint64 count
    );
    event MembersOnlySet(bool membersOnly);

    error NotSignedBy(address organisation);
    error EmptyAnchor(bytes32 root);
    error RootAlreadyAnchored(bytes32 root, int64 start, int64 end, uint64 count);
    error UnknownRoot(address organisation, bytes32 root);
    error InvalidProof(bytes32 root, bytes32 leafHash, uint256 index);

    constructor(address admin) EIP712("RootRegistry", "2") {
        _grantRole(DEFAULT_ADMIN_ROLE, admin);
    }

    function setMembersOnly(bool value) external onlyRole(DEFAULT_ADMIN_ROLE) {
        _membersOnly = value;
        emit MembersOnlySet(value);
    }

    /// Adds the anchors that are new. Sending the same ones again changes nothing.
    function append(address organisation, Anchor[] calldata batch, bytes calldata signature)
        external
    {
        if (_membersOnly) _checkRole(MEMBER_ROLE, organisation);
        (address signer, ECDSA.RecoverError problem,) = ECDSA.tryRecover(_digest(batch), signature);
        if (problem != ECDSA.RecoverError.NoError || signer != organisation) {
            revert NotSignedBy(organisation);
        }
        for (uint256 i = 0; i < batch.length; ++i) {
            _append(organisation, batch[i]);
        }
    }

    /// Reverts unless the leaf is at `index` under a root that the organisation anchored.
    /// Compute `leafHash` from the record yourself: SHA-256 of a zero byte and the leaf.
    function verify(
        address organisation,
        bytes32 root,
        bytes32 leafHash,
        uint256 index,
        bytes32[] calldata proof
    ) external view {
        uint64 count = _details[organisation][root].count;
        if (count == 0) revert UnknownRoot(organisation, root);
        if (!Inclusion.holds(root, count, leafHash, index, proof)) {
            revert InvalidProof(root, leafHash, index);
        }
    }

    /// Up to `limit` anchors from position `first` on, oldest first.
    function anchors(address organisation, uint256 first, uint256 limit)
        external
        view
        returns (bytes32[] memory roots, Details[] memory details)
    {
        bytes32[] storage all = _roots[organisation];
        uint256 size = Math.min(limit, Math.saturatingSub(all.length, first));
        roots = new bytes32[](size);
        details = new Details[](size);
        for (uint256 i = 0; i < size; ++i) {
            roots[i] = all[first + i];
            details[i] = _details[organisation][roots[i]];
        }
    }

    function anchorCount(address organisation) external view returns (uint256) {
        return _roots[organisation].length;
    }

    function rootAt(address organisation, uint256 position) external view returns (bytes32) {
        return _roots[organisation][position];
    }

    /// The number of readings under all of an organisation's roots.
    function recordCount(address organisation) external view returns (uint256) {
        return _records[organisation];
    }

    function membersOnly() external view returns (bool) {
        return _membersOnly;
    }

    function _append(address organisation, Anchor calldata anchor) private {
        if (anchor.count == 0 || anchor.end <= anchor.start) revert EmptyAnchor(anchor.root);
        Details memory known = _details[organisation][anchor.root];
        if (known.count == 0) {
            _details[organisation][anchor.root] = Details(
                SafeCast.toInt40(anchor.start),
                SafeCast.toInt40(anchor.end),
                anchor.count,
                uint40(block.timestamp),
                anchor.readings
            );
            _roots[organisation].push(anchor.root);
            _records[organisation] += anchor.readings;
            emit Anchored(organisation, anchor.root, anchor.start, anchor.end, anchor.count);
        } else if (
            known.start != anchor.start || known.end != anchor.end || known.count != anchor.count
                || known.readings != anchor.readings
        ) {
            revert RootAlreadyAnchored(anchor.root, known.start, known.end, known.count);
        }
    }

    function _digest(Anchor[] calldata batch) private view returns (bytes32) {
        bytes32[] memory hashes = new bytes32[](batch.length);
        for (uint256 i = 0; i < batch.length; ++i) {
            hashes[i] = keccak256(abi.encode(ANCHOR_TYPE, batch[i]));
        }
        return _hashTypedDataV4(
            keccak256(abi.encode(BATCH_TYPE, keccak256(abi.encodePacked(hashes))))
        );
    }
}
