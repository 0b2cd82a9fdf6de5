"""One package per back end, found by `twinkle_kernels.dispatch`.

A package defines `PRIORITY` (highest wins) and `supports(device, dtype)`, and must import on any machine. It has one
module for each op that it speeds up, with the same name and functions as that op's module in `reference`.
"""
