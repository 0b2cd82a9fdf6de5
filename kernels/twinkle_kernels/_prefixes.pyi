from collections.abc import Sequence

import numpy as np

def sorted_prefixes(keys: np.ndarray, lengths: Sequence[int]) -> tuple[list[int], list[int]]: ...
def prefix_tree(
    keys: np.ndarray, lengths: Sequence[int], least_shared: int
) -> tuple[list[int], list[int], list[int], list[int]]: ...
