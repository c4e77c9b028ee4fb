#!/usr/bin/env bash
# Checks Ranvier with a Windows Python under Wine, on x86-64 Linux. Wine is not Windows: it has the
# same interfaces and calling convention, over Linux's kernel and file systems.
#
#     scripts/check_windows.sh FOLDER [ARGUMENTS OF PYTHON...]
#
# It needs wine, micromamba, and the .venv that `python3 run.py demo` makes. conda-forge's Python
# for Windows, the wheels and Wine's prefix go into FOLDER, and nothing is installed on the system.
# With arguments it runs that Python on them, and with none the checks of check_windows.py.
set -euo pipefail

folder=$(realpath -m "${1:?Name a folder for the Windows Python.}")
shift
project=$(realpath "$(dirname "$0")/..")
root=$folder/python
linux=$project/.venv/bin/python

# It runs on Microsoft's own C library, which comes with that Python, with no installer or debugger.
export WINEDLLOVERRIDES="ucrtbase=n,b;mscoree=;mshtml=;winedbg.exe="
export WINEPREFIX=$folder/prefix WINEDEBUG=-all WINEPATH=$root/Library/bin

if [ ! -e "$folder/ready" ]; then
    # Later Pythons copy files and name the system by functions that Wine 8 lacks.
    micromamba create --yes --quiet --prefix "$root" --platform win-64 -c conda-forge python=3.11
    "$linux" -m pip install --quiet --no-compile --target "$root/Lib/site-packages" \
        --platform win_amd64 --python-version 3.11 --only-binary :all: \
        --constraint "$project/constraints.txt" "${project}[serve,tensorboard]" \
        colorama mpmath pytest safetensors scipy
    rm -r "$root/Lib/site-packages/ranvier"  # The checkout takes its place.
    "$linux" "$project/scripts/wine_random.py" "$root/bcryptprimitives.dll"
    wine wineboot --init
    touch "$folder/ready"
fi

if [ $# -eq 0 ]; then
    cd "$project"
    exec "$linux" -m scripts.check_windows "$folder"
fi
# Python will not start under Wine with a file as its output, so both streams go through pipes.
PYTHONPATH="Z:$project/src;Z:$project" exec wine "$root/python.exe" "$@" \
    </dev/null > >(cat) 2> >(cat >&2)
