"""Meshes written as in 'tp2+sp x pp2'."""

import re

from twinkle_mcore import DeviceMesh


def mesh_of(layout):
    sizes = {f"{axis}_size": int(size) for axis, size in re.findall(r"([a-z]+)(\d+)", layout)}
    return DeviceMesh.from_sizes(sequence_parallel="+sp" in layout, **sizes)
