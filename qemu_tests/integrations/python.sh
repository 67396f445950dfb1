#!/bin/sh
# Prints the path of a Python of that version. If the machine has none, it gets conda-forge's.
set -e
python$1 -c 'import sys; print(sys.executable)' 2> /dev/null && exit
folder=$PWD/.venv/python$1
if [ ! -x "$folder/bin/python" ]; then
    command -v micromamba > /dev/null || { echo "Install Python $1 or micromamba" >&2; exit 1; }
    micromamba create --yes --quiet --prefix "$folder" --channel conda-forge "python=$1" >&2
fi
echo "$folder/bin/python"
