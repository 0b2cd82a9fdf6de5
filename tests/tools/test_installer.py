"""INSTALL_MEGATRON.sh, with stand-ins for pip, torch and the vendors' programs."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAMS = ("cat", "dirname", "env", "grep", "mktemp", "paste", "rm", "sed", "sh", "sort", "tr")
ACCELERATORS = ("flash-attn", "transformer-engine", "apex", "flash-linear-attention")

PIP = """
import json, os, sys
from pathlib import Path
import torch

site, arguments = Path(__file__).parent, sys.argv[1:]
if arguments[0] == "list":
    print(f"numpy==2.0\\nnvidia-nccl-cu13==2.28\\ntorch=={torch.__version__}\\ntriton==3.6.0")
if arguments[0] == "install":
    pins = Path(arguments[arguments.index("--constraint") + 1]).read_text().split()
    with open(site / "calls", "a") as calls:
        print(json.dumps({"target": arguments[-1], "pins": pins, "env": dict(os.environ)}), file=calls)
    if os.environ.get("FAILS", "?") in arguments[-1]:
        sys.exit(1)
    modules = {
        "flash-attn": ["flash_attn"],
        "transformer-engine": ["transformer_engine/pytorch"],
        "git+": ["amp_C", "fused_weight_gradient_mlp_cuda"],
        "flash-linear-attention": ["fla/ops/gated_delta_rule"],
        "torch-npu": ["torch_npu"],
    }
    for name in modules:
        if arguments[-1].startswith(name) and name != os.environ.get("BROKEN"):
            for module in modules[name]:
                (site / module).mkdir(parents=True)
"""


class Machine:
    def __init__(self, folder):
        self.folder = folder
        for program in PROGRAMS:
            (folder / program).symlink_to(shutil.which(program))
        self.program("python3", f'exec "{sys.executable}" -S "$@"')  # -S hides the real packages
        (folder / "pip.py").write_text(PIP)
        self.torch("2.11.0+cu130", "13.0")

    def program(self, name, body):
        (self.folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (self.folder / name).chmod(0o755)

    def torch(self, version, cuda):
        (self.folder / "torch.py").write_text(f"__version__ = {version!r}\nclass version: cuda = {cuda!r}\n")

    def cuda(self, *gpus, nvcc="13.0"):
        if gpus:
            self.program("nvidia-smi", "\n".join(f"echo '{gpu}'" for gpu in gpus))
        if nvcc:
            self.program("nvcc", f"echo 'Cuda compilation tools, release {nvcc}, V{nvcc}.88'")

    def install(self, *arguments, **variables):
        log = self.folder / "calls"
        log.write_text("")
        env = {"PATH": str(self.folder), "PYTHONPATH": str(self.folder), **variables}
        command = ["sh", ROOT / "INSTALL_MEGATRON.sh", *arguments]
        result = subprocess.run(command, env=env, cwd=self.folder, capture_output=True, text=True)
        self.calls = [json.loads(line) for line in log.read_text().splitlines()]
        summary = result.stdout.partition("Summary:\n")[2].partition("\n\n")[0]
        self.outcomes = dict(line.split(maxsplit=1) for line in summary.splitlines())
        return result

    def calls_for(self, word):
        return [call for call in self.calls if word in call["target"] and call["target"] != str(ROOT)]


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_builds_for_the_cards_present_keeps_torch_and_can_run_twice(machine):
    machine.cuda("NVIDIA H100, 9.0", "NVIDIA A10, 8.6", "NVIDIA H100, 9.0", "Tesla T4, 7.5")
    assert machine.install().returncode == 0
    assert machine.outcomes == dict.fromkeys(("twinkle-mcore", *ACCELERATORS), "installed")
    for call in machine.calls:
        assert call["pins"] == ["nvidia-nccl-cu13==2.28", "torch==2.11.0+cu130", "triton==3.6.0"]
        assert call["env"]["TORCH_CUDA_ARCH_LIST"] == "7.5;8.6;9.0"
    [flash], [engine], [apex], [_] = map(machine.calls_for, ACCELERATORS)
    assert flash["env"]["FLASH_ATTN_CUDA_ARCHS"] == "80;90"
    assert (engine["target"], engine["env"]["NVTE_CUDA_ARCHS"]) == ("transformer-engine[pytorch,core_cu13]", "86;90")
    assert apex["target"].startswith("git+") and apex["env"]["APEX_CUDA_EXT"] == "1"

    assert machine.install().returncode == 0
    assert not any(map(machine.calls_for, ACCELERATORS))
    assert {machine.outcomes[name] for name in ACCELERATORS} == {"already installed"}


@pytest.mark.parametrize("fault", ["FAILS", "BROKEN"])
def test_a_failed_build_is_reported_and_stops_no_other(machine, fault):
    machine.cuda("NVIDIA H100, 9.0")
    assert machine.install(**{fault: "flash-attn"}).returncode == 2
    assert machine.outcomes["flash-attn"].startswith("FAILED")
    assert machine.outcomes["transformer-engine"] == machine.outcomes["apex"] == "installed"


@pytest.mark.parametrize("arch", [["--arch", "sm_90a,12.0"], ["--arch=120;90"]])
def test_dry_run_on_a_login_node(machine, arch):
    machine.cuda()
    result = machine.install("--dry-run", "--skip", "apex", *arch)
    assert result.returncode == 0 and machine.calls == []
    assert "cuda 9.0;12.0" in result.stdout and "FLASH_ATTN_CUDA_ARCHS=90;120" in result.stdout
    assert machine.outcomes["apex"] == "skipped: as asked"


@pytest.mark.parametrize(
    ("gpu", "nvcc", "reason", "installed"),
    [
        ("Tesla T4, 7.5", "13.0", "sm_80", ["apex"]),
        ("NVIDIA H100, 9.0", None, "needs nvcc", ["flash-linear-attention"]),
        ("NVIDIA H100, 9.0", "12.8", "torch was built with 13.0", ["flash-linear-attention"]),
        ("PPU-ZW810E, 8.0", "13.0", "vendor", []),
    ],
)
def test_what_cannot_be_built_is_skipped(machine, gpu, nvcc, reason, installed):
    machine.cuda(gpu, nvcc=nvcc)
    assert machine.install().returncode == 0
    assert reason in machine.outcomes["flash-attn"] and reason in machine.outcomes["transformer-engine"]
    assert [name for name in ACCELERATORS if machine.calls_for(name)] == installed


def test_ascend_gets_the_torch_npu_of_its_torch(machine):
    machine.torch("2.15.0+cpu", None)
    machine.program("npu-smi", "echo 910B")
    assert machine.install().returncode == 0
    assert [call["target"] for call in machine.calls] == [str(ROOT), "torch-npu==2.15.0.*"]


def test_without_a_working_driver_only_the_package_is_installed(machine):
    machine.program("nvidia-smi", "echo 'NVIDIA-SMI has failed'; exit 9")
    assert machine.install().returncode == 0
    assert [call["target"] for call in machine.calls] == [str(ROOT)]


@pytest.mark.parametrize(
    ("arguments", "torch", "message"),
    [
        (["--arch", "hopper"], ("2.11.0", "13.0"), "'hopper' is no GPU architecture"),
        (["--arch"], ("2.11.0", "13.0"), "needs a value"),
        (["--skip", "torch"], ("2.11.0", "13.0"), "cannot skip 'torch'"),
        (["--force"], ("2.11.0", "13.0"), "unknown argument"),
        ([], ("2.9.1", "12.8"), "never replaces your 2.9.1"),
        (["--arch", "90"], ("2.11.0+cpu", None), "has no CUDA"),
    ],
)
def test_refusals(machine, arguments, torch, message):
    machine.torch(*torch)
    result = machine.install(*arguments)
    assert result.returncode == 1 and machine.calls == []
    assert message in result.stderr and result.stderr.count("\n") == 1
