"""Block-FP8 sources, against blocks that are scaled one by one."""

import itertools

import pytest
import torch

from tests.convert.helpers import assert_same_bits, edited_copy, json_in, tensors_in
from tests.support.models import build, model_folder
from twinkle_mcore.bridge import tiles
from twinkle_mcore.convert import convert

ROWS, COLUMNS = 16, 12  # of a block; they divide few of the widths
BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [ROWS, COLUMNS]}


def quantized(family):
    """The tensors to store, and what they stand for."""
    stored = tensors_in(model_folder(family))
    meant = {name: values.clone() for name, values in stored.items()}
    for name in [name for name, values in meant.items() if values.ndim > 1 and ("proj" in name or "linear" in name)]:
        *experts, height, width = stored[name].shape
        stored[name] = (100 * stored[name]).to(torch.float8_e4m3fn)
        scales = stored[f"{name}_scale_inv"] = torch.rand(*experts, -(-height // ROWS), -(-width // COLUMNS))
        for *expert, row, column in itertools.product(*map(range, scales.shape)):
            block = (*expert, slice(row * ROWS, (row + 1) * ROWS), slice(column * COLUMNS, (column + 1) * COLUMNS))
            meant[name][block] = stored[name][block].float() * scales[*expert, row, column]
    return stored, meant


@pytest.mark.parametrize(("family", "dtype"), [("deepseek_v3", None), ("granitemoe", None), ("qwen3", "bf16")])
def test_weights_are_multiplied_by_their_blocks_scales(family, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "BAND_BYTES", 6000)
    stored, meant = quantized(family)
    source = edited_copy(model_folder(family), tmp_path / "source", stored, quantization_config=BLOCK_FP8)
    megatron = convert(source, tmp_path / "megatron", to="megatron", dtype=dtype, verify=True)
    back = convert(megatron, tmp_path / "back", to="hf")
    assert_same_bits(tensors_in(back), {name: values.bfloat16() if dtype else values for name, values in meant.items()})
    assert "quantization_config" not in json_in(back)


@pytest.mark.parametrize(
    ("name", "scales", "message"),
    [
        ("self_attn.q_proj", None, "q_proj.weight_scale_inv, are missing"),
        ("self_attn.q_proj", torch.ones(1, 1), r"must be floats of shape \(6, 4\)"),
        ("input_layernorm", torch.ones(1), "nothing in this model maps"),
    ],
)
def test_a_missing_or_stray_scale_is_an_error(name, scales, message, tmp_path):
    stored = quantized("qwen3")[0] | {f"model.layers.1.{name}.weight_scale_inv": scales}
    stored = {name: values for name, values in stored.items() if values is not None}
    source = edited_copy(model_folder("qwen3"), tmp_path / "source", stored, quantization_config=BLOCK_FP8)
    with pytest.raises(ValueError, match=message):
        convert(source, tmp_path / "new", to="hf")


@pytest.mark.parametrize("method", ["awq", "gptq", "bitsandbytes", "compressed-tensors", "mxfp4", "fp8"])
def test_other_formats_are_refused_by_name(method, tmp_path):
    source = edited_copy(model_folder("qwen3"), tmp_path / "source", quantization_config={"quant_method": method})
    with pytest.raises(ValueError, match=f"quantized with {method}"):
        convert(source, tmp_path / "new", to="megatron")


def test_a_model_says_how_to_dequantize(tmp_path):
    with pytest.raises(ValueError, match="twinkle-mcore convert"):
        build(edited_copy(model_folder("qwen3"), tmp_path / "source", quantization_config=BLOCK_FP8))
