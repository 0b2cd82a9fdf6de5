"""`packed_attention` for a replayable layout. A back end that sets `WIDEST_REPLAYED` reads it from tables alone."""

from twinkle_kernels.backends.reference.packed_attention import attend as attend
