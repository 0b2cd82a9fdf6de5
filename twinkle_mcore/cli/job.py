"""The start of every command that runs on a mesh."""

from typing import TYPE_CHECKING

from twinkle_mcore.cli.settings import MeshSettings
from twinkle_mcore.runtime.hub import resolve_model
from twinkle_mcore.runtime.session import initialize

if TYPE_CHECKING:
    from twinkle_mcore.bridge.architecture import Architecture


def start_job(model_id: str, parallel: MeshSettings, seed: int = 42) -> "Architecture":
    """Set the global mesh. A wrong id or an impossible mesh fails here, before any data or weights are read."""
    mesh = parallel.mesh()
    folder = resolve_model(model_id, weights=False)

    from twinkle_mcore.bridge.architecture import Architecture, read_config

    architecture = Architecture.of(read_config(folder))
    architecture.check_mesh(mesh)
    initialize(global_device_mesh=mesh, seed=seed, timeout=parallel.timeout)
    return architecture
