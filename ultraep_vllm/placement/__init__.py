"""The slow loop: which static experts each rank holds, and when to rearrange them.

A server whose experts can move starts at `rebalance_policy`, which uses:

    layout_search       builds and improves one layer's layout, with `redundant_experts`, `swaps` and `summation`
    estimate            predicts a layer's time under a layout

`router_groups` takes its place under a kernel that routes by groups. A server starts from the load in `history_file`,
or from a placement file:

    homes               chooses each expert's rank, with `packing`
    file, export        our own file format, and those of other servers

`eplb` is a drop-in replacement for DeepSeek's `rebalance_experts`. The server does not use it.
"""
