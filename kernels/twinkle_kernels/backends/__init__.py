"""One package per back end, found by `twinkle_kernels.dispatch`.

A package must import on any machine. It has one module for each op that it speeds up, with the same name and functions
as that op's module in `reference`. It defines:

- `PRIORITY`: the highest wins.
- `unavailable(device, dtype)`: why it cannot run there, or None. `supports(device, dtype)` will do instead.
- `CHECK_FIRST = True`, optionally: unless forced, it runs an op only after matching the reference on a sample.
- `ONLY_IF_FORCED_ON`, optionally: device types on which it is never the default.
"""
