#!/bin/sh
# Downloads into .whl/ what gpu_check.sh needs beyond a typical PyTorch image, for Python 3.12 on x86-64 Linux.
# Arguments name further packages. Dependencies are not followed, so torch is never among them.
set -eu
cd "$(dirname "$0")/.."

rm -f .whl/*.whl # Two versions of one package would stop the install.
mkdir -p .whl
echo '*' >.whl/.gitignore
"${PYTHON:-python3}" -m pip download --quiet --no-deps --only-binary=:all: --dest .whl \
    --python-version 3.12 --implementation cp \
    --platform manylinux_2_28_x86_64 --platform manylinux_2_24_x86_64 --platform manylinux2014_x86_64 \
    'megatron-core==0.21.*' 'liger-kernel>=0.8.7' 'flash-linear-attention>=0.5.2' 'fla-core>=0.5.2' einops \
    cyclopts docstring-parser rich-rst "$@"
du -ch .whl/*.whl
