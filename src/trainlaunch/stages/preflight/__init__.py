"""The preflight tests the network, the devices and the collectives before the script starts.

`planner` plans two launches: `network` runs once on each host, and then `rank_main` on every rank.
Only `groups` and `collectives` import torch.
"""
