// SPDX-License-Identifier: UNLICENSED
pragma solidity 0.8.39;

import {AccessControl} from "@openzeppelin/contracts/access/AccessControl.sol";
import {ERC20} from "@openzeppelin/contracts/token/ERC20/ERC20.sol";
import {ECDSA} from "@openzeppelin/contracts/utils/cryptography/ECDSA.sol";
import {EIP712} from "@openzeppelin/contracts/utils/cryptography/EIP712.sol";
import {Math} from "@openzeppelin/contracts/utils/math/Math.sol";
import {RootRegistry} from "./RootRegistry.sol";

/// A token that pays `dataSize * rate`, once for each run, round and account.
///
/// A payment takes the word of two parties: the node signs a claim, and a coordinator relays it or
/// signs a receipt for it. WARNING: a coordinator can invent nodes and chooses the rate, so it can
/// mint at will. Caps restrain nodes, not coordinators.
contract RewardRegistry is ERC20, AccessControl, EIP712 {
    /// `rate` is in the token's smallest unit for each record.
    struct Claim {
        uint64 run;
        uint32 round;
        address account;
        address payee;
        uint64 dataSize;
        uint128 rate;
    }

    struct Entry {
        bool selected;
        bool finished;
        uint64 dataSize;
        // The account's number of anchors when it was paid, which names its latest root for good.
        uint64 anchors;
    }

    struct Cap {
        bool isSet;
        uint64 dataSize;
    }

    enum Reason {
        AlreadyPaid,
        NotSelected,
        BadSignature,
        NoPayee
    }

    bytes32 public constant COORDINATOR_ROLE = keccak256("COORDINATOR_ROLE");

    bytes32 private constant CLAIM_TYPE = keccak256(
        "Claim(uint64 run,uint32 round,address account,address payee,uint64 dataSize,uint128 rate)"
    );
    bytes32 private constant RECEIPT_TYPE = keccak256("Receipt(bytes32 claim)");

    RootRegistry public immutable roots;
    /// Where this contract's events start, except on chains such as Arbitrum's, whose
    /// `block.number` is that of their parent chain.
    uint256 public immutable firstBlock = block.number;

    uint64 private _defaultCap = type(uint64).max;
    bool private _anchoredOnly;
    uint256 private _totalRedeemed;
    // Clients read this by its slot, 10, as the first release has no view of it. Do not move it.
    mapping(address account => Cap) private _caps;
    mapping(uint64 run => mapping(uint32 round => mapping(address account => Entry))) private
        _entries;
    address[] private _holders;
    mapping(address account => bool) private _isHolder;

    event Selected(uint64 indexed run, uint32 indexed round, address indexed account);
    /// `dataSize` is what was paid for, after any cap. `latestRoot` is zero if there is none.
    event Paid(
        uint64 indexed run,
        uint32 indexed round,
        address indexed account,
        address payee,
        uint64 dataSize,
        uint256 amount,
        bytes32 latestRoot
    );
    event Skipped(uint256 position, Reason reason);
    event Redeemed(address indexed holder, uint256 amount, string memo);
    event CapSet(address indexed account, uint64 dataSize);
    event DefaultCapSet(uint64 dataSize);
    event AnchoredOnlySet(bool anchoredOnly);

    error OneSignatureEach(uint256 claims, uint256 signatures);
    error ClaimRefused(Reason reason);
    error NotFromCoordinator(address signer);

    constructor(address admin, RootRegistry roots_)
        ERC20("Federated Learning Reward", "PPFL")
        EIP712("RewardRegistry", "1")
    {
        roots = roots_;
        _grantRole(DEFAULT_ADMIN_ROLE, admin);
        _grantRole(COORDINATOR_ROLE, admin);
    }

    /// Adds accounts to a round's selection. Those that are in it already stay as they are.
    function select(uint64 run, uint32 round, address[] calldata accounts)
        external
        onlyRole(COORDINATOR_ROLE)
    {
        for (uint256 i = 0; i < accounts.length; ++i) {
            _select(run, round, accounts[i]);
        }
    }

    /// Pays the claims of nodes that entered the model. A bad one is skipped and blocks no other.
    function pay(Claim[] calldata claims, bytes[] calldata signatures)
        external
        onlyRole(COORDINATOR_ROLE)
    {
        if (claims.length != signatures.length) {
            revert OneSignatureEach(claims.length, signatures.length);
        }
        for (uint256 i = 0; i < claims.length; ++i) {
            (bool refused, Reason reason) = _check(claims[i], signatures[i]);
            if (refused) emit Skipped(i, reason);
            else _pay(claims[i]);
        }
    }

    /// Pays a claim on a coordinator's receipt, whoever sends it. The receipt also stands for the
    /// selection, which a coordinator that went down may never have posted.
    function collect(Claim calldata claim, bytes calldata signature, bytes calldata receipt)
        external
    {
        address signer = _signer(keccak256(abi.encode(RECEIPT_TYPE, _hash(claim))), receipt);
        if (signer == address(0) || !hasRole(COORDINATOR_ROLE, signer)) {
            revert NotFromCoordinator(signer);
        }
        _select(claim.run, claim.round, claim.account);
        (bool refused, Reason reason) = _check(claim, signature);
        if (refused) revert ClaimRefused(reason);
        _pay(claim);
    }

    /// Destroys the sender's tokens. What it gets for them is agreed off the chain, and `memo` can
    /// name that agreement.
    function redeem(uint256 amount, string calldata memo) external {
        _burn(msg.sender, amount);
        _totalRedeemed += amount;
        emit Redeemed(msg.sender, amount, memo);
    }

    /// Sets the largest data size for which an account is paid in a round.
    function setCap(address account, uint64 dataSize) external onlyRole(DEFAULT_ADMIN_ROLE) {
        _caps[account] = Cap(true, dataSize);
        emit CapSet(account, dataSize);
    }

    /// Sets the cap of the accounts that have none of their own.
    function setDefaultCap(uint64 dataSize) external onlyRole(DEFAULT_ADMIN_ROLE) {
        _defaultCap = dataSize;
        emit DefaultCapSet(dataSize);
    }

    /// Whether an account is paid for no more records than it has anchored.
    function setAnchoredOnly(bool value) external onlyRole(DEFAULT_ADMIN_ROLE) {
        _anchoredOnly = value;
        emit AnchoredOnlySet(value);
    }

    function entry(uint64 run, uint32 round, address account)
        external
        view
        returns (bool selected, bool finished, uint64 dataSize, bytes32 latestRoot)
    {
        Entry memory known = _entries[run][round][account];
        return (known.selected, known.finished, known.dataSize, _root(account, known.anchors));
    }

    /// The largest data size for which the account would be paid now.
    function capOf(address account) public view returns (uint64) {
        uint64 cap = _caps[account].isSet ? _caps[account].dataSize : _defaultCap;
        // The minimum is at most `cap`, so it fits.
        return _anchoredOnly ? uint64(Math.min(cap, roots.recordCount(account))) : cap;
    }

    /// Up to `limit` of the accounts that ever held tokens, from position `first` on, and their
    /// balances. Chain nodes prune old events, so those cannot be relied on for this.
    function holders(uint256 first, uint256 limit)
        external
        view
        returns (address[] memory accounts, uint256[] memory balances)
    {
        uint256 size = Math.min(limit, Math.saturatingSub(_holders.length, first));
        accounts = new address[](size);
        balances = new uint256[](size);
        for (uint256 i = 0; i < size; ++i) {
            accounts[i] = _holders[first + i];
            balances[i] = balanceOf(accounts[i]);
        }
    }

    function defaultCap() external view returns (uint64) {
        return _defaultCap;
    }

    function anchoredOnly() external view returns (bool) {
        return _anchoredOnly;
    }

    function totalRedeemed() external view returns (uint256) {
        return _totalRedeemed;
    }

    function _update(address from, address to, uint256 value) internal override {
        if (value != 0 && to != address(0) && balanceOf(to) == 0 && !_isHolder[to]) {
            _isHolder[to] = true;
            _holders.push(to);
        }
        super._update(from, to, value);
    }

    function _select(uint64 run, uint32 round, address account) private {
        Entry storage known = _entries[run][round][account];
        if (!known.selected) {
            known.selected = true;
            emit Selected(run, round, account);
        }
    }

    function _check(Claim calldata claim, bytes calldata signature)
        private
        view
        returns (bool refused, Reason reason)
    {
        address signer = _signer(_hash(claim), signature);
        if (signer == address(0) || signer != claim.account) return (true, Reason.BadSignature);
        if (claim.payee == address(0)) return (true, Reason.NoPayee);
        Entry storage known = _entries[claim.run][claim.round][claim.account];
        if (!known.selected) return (true, Reason.NotSelected);
        return (known.finished, Reason.AlreadyPaid);
    }

    function _pay(Claim calldata claim) private {
        uint64 dataSize = uint64(Math.min(claim.dataSize, capOf(claim.account)));
        // Each anchor costs gas, so their number fits.
        uint64 anchors = uint64(roots.anchorCount(claim.account));
        _entries[claim.run][claim.round][claim.account] = Entry(true, true, dataSize, anchors);
        uint256 amount = uint256(dataSize) * claim.rate;
        _mint(claim.payee, amount);
        bytes32 root = _root(claim.account, anchors);
        emit Paid(claim.run, claim.round, claim.account, claim.payee, dataSize, amount, root);
    }

    function _root(address account, uint64 anchors) private view returns (bytes32) {
        return anchors == 0 ? bytes32(0) : roots.rootAt(account, anchors - 1);
    }

    function _hash(Claim calldata claim) private pure returns (bytes32) {
        return keccak256(abi.encode(CLAIM_TYPE, claim));
    }

    /// Zero if the signature is not valid.
    function _signer(bytes32 structHash, bytes calldata signature) private view returns (address) {
        (address signer,,) = ECDSA.tryRecover(_hashTypedDataV4(structHash), signature);
        return signer;
    }
}
