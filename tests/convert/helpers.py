import functools
import json
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.models import model_folder
from twinkle_mcore.convert import convert

_scratch = tempfile.TemporaryDirectory()


def tensors_in(folder):
    return {name: values for path in folder.glob("*.safetensors") for name, values in load_file(path).items()}


def assert_same_bits(actual, wanted):
    def bits(values):
        return values.dtype, values.shape, values.reshape(-1).view(torch.uint8).numpy().tobytes()

    assert actual.keys() == wanted.keys()
    assert not [name for name in wanted if bits(actual[name]) != bits(wanted[name])]


def edited_copy(source, folder, tensors=None, **settings):
    shutil.copytree(source, folder)
    if tensors is not None:
        save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json_in(folder) | settings))
    return folder


def json_in(folder, name="config.json"):
    return json.loads((folder / name).read_text())


@functools.cache
def converted(family, **changes):
    return convert(model_folder(family, **changes), Path(tempfile.mkdtemp(dir=_scratch.name), family), to="megatron")
