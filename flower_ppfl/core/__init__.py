"""All that an auditor must read: the ciphers, the protocol, and what they keep on disk.

Nothing here imports Flower, PyTorch or web3, or any other package of ours but `errors` and `logs`.
"""
