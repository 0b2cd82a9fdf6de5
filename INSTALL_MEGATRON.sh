#!/bin/sh
# Installs twinkle-mcore, Megatron-core and the optional accelerators that fit this machine. See docs/install.md.
set -eu

PYTHON=${PYTHON:-python3}
ROOT=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd)
ACCELERATORS='flash-attn transformer-engine apex flash-linear-attention'

usage() {
    cat <<EOF
Usage: sh INSTALL_MEGATRON.sh [--arch ARCH] [--skip NAMES] [--dry-run]

  --arch ARCH    GPU architectures (9.0, sm_90 or 80,90), ascend or cpu. Default: this machine's.
  --skip NAMES   Accelerators to leave out, with commas: $ACCELERATORS.
  --dry-run      Print the commands and change nothing.

PYTHON names the interpreter, which must already have torch. MAX_JOBS limits parallel compilers.
EOF
}

die() {
    echo "error: $*" >&2
    exit 1
}

words() { echo "$1" | tr ',;' '  '; }
joined() { sort -nu | paste -s -d ';' -; }
can_import() { "$PYTHON" -c "import torch, $1" >/dev/null 2>&1; }
record() { summary="$summary$(printf '\n  %-24s %s' "$1" "$2")"; }

parse_arguments() {
    arch='' skipped='' dry_run=false
    while [ $# -gt 0 ]; do
        case $1 in
            --arch=* | --skip=*)
                option=$1
                shift
                set -- "${option%%=*}" "${option#*=}" "$@"
                continue
                ;;
            --arch | --skip)
                [ -n "${2:-}" ] || die "$1 needs a value."
                if [ "$1" = --arch ]; then arch=$2; else skipped="$skipped $(words "$2")"; fi
                shift
                ;;
            --dry-run) dry_run=true ;;
            -h | --help) usage && exit 0 ;;
            *) die "unknown argument '$1'; see --help." ;;
        esac
        shift
    done
    for name in $skipped; do
        case " $ACCELERATORS " in
            *" $name "*) ;;
            *) die "cannot skip '$name'; choose from $ACCELERATORS." ;;
        esac
    done
}

inspect_python() {
    "$PYTHON" -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null ||
        die "$PYTHON is not Python 3.12 or later; set PYTHON to one that is."
    "$PYTHON" -m pip --version >/dev/null 2>&1 || die "$PYTHON has no pip; run '$PYTHON -m ensurepip'."
    # Without autoload, a torch_npu whose toolkit is not set up cannot stop the import.
    found=$(TORCH_DEVICE_BACKEND_AUTOLOAD=0 "$PYTHON" -c 'import torch; print(torch.__version__, torch.version.cuda)' \
        2>/dev/null) || die "$PYTHON cannot import torch; first install the build of it that fits your hardware."
    torch_version=${found% *} torch_cuda=${found#* }
    case $torch_version in
        [01].* | 2.[0-9].* | 2.10.*) die "torch 2.11 or later is needed, and this script never replaces your $torch_version." ;;
    esac
}

# Sets `platform`, and for CUDA `capabilities`, such as "80 90".
detect_hardware() {
    capabilities='' has_device=false gpus=''
    if gpus=$(nvidia-smi --query-gpu=name,compute_cap --format=csv,noheader 2>/dev/null) && [ -n "$gpus" ]; then
        has_device=true
        arch=${arch:-$(echo "$gpus" | sed 's/.*, *//')}
    elif npu-smi info >/dev/null 2>&1; then
        has_device=true
        arch=${arch:-ascend}
    fi
    case ${arch:-cpu} in
        cpu | ascend) platform=${arch:-cpu} && return ;;
    esac
    for name in $(words "$arch"); do
        number=$(echo "$name" | sed -n 's/^\(sm_\)\{0,1\}\([1-9][0-9]\{0,1\}\)\.\{0,1\}\([0-9]\)a\{0,1\}$/\2\3/p')
        [ -n "$number" ] || die "'$name' is no GPU architecture; give --arch as 9.0, sm_90, 80,90, ascend or cpu."
        capabilities="$capabilities $number"
    done
    [ -n "$capabilities" ] || die "--arch names no architecture."
    [ "$torch_cuda" != None ] || die "torch $torch_version has no CUDA; install a CUDA build, or give --arch cpu."
    case ${PPU_SDK:+PPU}$gpus in
        *PPU*) platform=ppu ;;
        *) platform=cuda ;;
    esac
}

# Under these pins pip fails rather than change torch, or a library that torch was built against.
write_constraints() {
    constraints=$(mktemp)
    trap 'rm -f "$constraints"' EXIT
    trap 'exit 130' INT TERM
    "$PYTHON" -m pip list --format=freeze 2>/dev/null |
        grep -i -E '^(torch|torchvision|torchaudio|torch.npu|(pytorch.)?triton|nvidia.*)==' >"$constraints" || true
    grep -q -i '^torch==' "$constraints" || die "pip does not list torch, so it could not be kept from replacing it."
}

# pip_install VARIABLE=VALUE... -- ARGUMENT...
pip_install() {
    for word; do
        shift
        if [ "$word" = -- ]; then
            set -- "$@" "$PYTHON" -m pip install --constraint "$constraints"
        else
            set -- "$@" "$word"
        fi
    done
    echo "+ $*"
    $dry_run || env "$@"
}

# install_optional NAME MODULES ARGUMENTS_OF_PIP_INSTALL...
install_optional() {
    name=$1 modules=$2
    shift 2
    if can_import "$modules"; then
        record "$name" 'already installed'
    elif ! pip_install "$@"; then
        failed=true
        record "$name" "FAILED: see pip's output above"
    elif $dry_run || ! $has_device || can_import "$modules"; then
        record "$name" "$done_word"
    else
        failed=true
        record "$name" "FAILED: it installed, but 'import $modules' does not work; repair or uninstall it"
    fi
}

# Prints why this accelerator is not built here, or nothing.
obstacle() {
    nvcc_version=$("${CUDA_HOME:+$CUDA_HOME/bin/}nvcc" --version 2>/dev/null | sed -n 's/.*release \([0-9.]*\),.*/\1/p')
    case "$skipped " in
        *" $1 "*) echo 'as asked' && return ;;
    esac
    if [ "$platform" = ppu ]; then
        echo "a PPU needs its vendor's build"
    elif [ "$1" != apex ] && [ -z "$(ampere_and_later)" ]; then
        echo 'it needs sm_80 or later'
    elif [ "$1" = flash-linear-attention ]; then
        return # It is all Triton, so it needs no nvcc.
    elif [ -z "$nvcc_version" ]; then
        echo 'it needs nvcc, on PATH or under CUDA_HOME'
    elif [ "${nvcc_version%%.*}" != "${torch_cuda%%.*}" ]; then
        echo "nvcc is CUDA $nvcc_version, but torch was built with $torch_cuda"
    fi
}

ampere_and_later() {
    for number in $capabilities; do
        [ "$number" -lt 80 ] || echo "$number"
    done
}

install_accelerator() {
    case $1 in
        flash-attn)
            # It has one target for each major version.
            install_optional "$1" flash_attn "FLASH_ATTN_CUDA_ARCHS=$(ampere_and_later | sed 's/.$/0/' | joined)" \
                -- --no-build-isolation flash-attn
            ;;
        transformer-engine)
            # Its binding includes cuDNN's and NCCL's headers, which torch's wheels keep in site-packages.
            wheels=$("$PYTHON" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')/nvidia
            install_optional "$1" transformer_engine.pytorch NVTE_FRAMEWORK=pytorch \
                "NVTE_CUDA_ARCHS=$(ampere_and_later | joined)" \
                "CPATH=${CPATH:+$CPATH:}$wheels/cudnn/include:$wheels/nccl/include" \
                -- --no-build-isolation "transformer-engine[pytorch,core_cu${torch_cuda%%.*}]"
            ;;
        apex)
            # The package called apex on PyPI is unrelated.
            install_optional "$1" 'amp_C, fused_weight_gradient_mlp_cuda' APEX_CPP_EXT=1 APEX_CUDA_EXT=1 \
                -- --no-build-isolation git+https://github.com/NVIDIA/apex.git
            ;;
        flash-linear-attention)
            install_optional "$1" fla.ops.gated_delta_rule -- 'flash-linear-attention>=0.5.2'
            ;;
    esac
}

install_cuda_accelerators() {
    has_build_tools=false
    for accelerator in $ACCELERATORS; do
        reason=$(obstacle "$accelerator")
        if [ -n "$reason" ]; then
            record "$accelerator" "skipped: $reason"
            continue
        fi
        # They compile against the installed torch, so without pip's isolation, which would have brought these.
        $has_build_tools || pip_install -- setuptools wheel packaging ninja psutil pybind11 || true
        has_build_tools=true
        install_accelerator "$accelerator"
    done
}

parse_arguments "$@"
inspect_python
detect_hardware
write_constraints
summary='' failed=false done_word=installed
if $dry_run; then done_word='would be installed'; fi
# One compiler for each core runs out of memory on flash-attn.
export MAX_JOBS="${MAX_JOBS:-4}"
if [ -n "$capabilities" ]; then
    TORCH_CUDA_ARCH_LIST=$(for number in $capabilities; do echo "${number%?}.${number#"${number%?}"}"; done | joined)
    export TORCH_CUDA_ARCH_LIST
fi
echo "Installing for $platform${capabilities:+ $TORCH_CUDA_ARCH_LIST}. These stay as they are: $(paste -s -d ' ' "$constraints")"

pip_install -- --editable "$ROOT" || die "twinkle-mcore did not install; see pip's output above."
record twinkle-mcore "$done_word"
case $platform in
    cuda | ppu) install_cuda_accelerators ;;
    # Each torch_npu works with the torch of the same version only.
    ascend) install_optional torch-npu torch_npu -- "torch-npu==${torch_version%%[!0-9.]*}.*" ;;
esac

printf '\nSummary:%s\n\nCheck the result with: twinkle-mcore doctor\n' "$summary"
if $failed; then exit 2; fi
