"""Rewards and anchors on an Ethereum chain.

`accounts`, `eip712` and `claims` run on training nodes and need only the base install. The other
modules need the ``chain`` extra; start with `connection.open_chain`.
"""

import sys

RECURSION_LIMIT = sys.getrecursionlimit()  # From before web3 is imported; see `node`.
