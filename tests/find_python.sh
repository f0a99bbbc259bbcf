#!/bin/sh
# Print the path of a Python such as 3.10: one on PATH, or pyenv's, or else one installed under build/.
set -eu
version=$1
own=$(cd "$(dirname "$0")/.." && pwd)/build/python$version
pyenv_root=${PYENV_ROOT:-$(pyenv root 2>/dev/null || echo "$HOME/.pyenv")}
for python in "python$version" "$pyenv_root/versions/$version".*/bin/python "$own/bin/python"; do
    "$python" -c 'import sys; print(sys.executable)' 2>/dev/null && exit
done
if command -v micromamba >/dev/null; then
    micromamba create --quiet --yes --prefix "$own" --channel conda-forge "python=$version" >&2
    echo "$own/bin/python"
else
    "${UV:-uv}" python install --no-bin "$version" >&2
    "${UV:-uv}" python find "$version"
fi
