#!/usr/bin/env bash
# Checks the recorded digests with AArch64 code, under emulation on an x86-64 Debian machine.
#
#     scripts/check_aarch64.sh FOLDER [ARGUMENTS OF PYTHON...]
#
# It needs qemu-user and pip. Debian's arm64 Python and the aarch64 wheels are unpacked into FOLDER,
# and nothing is installed on the system. The core is a Neoverse N1, unless QEMU_CPU names another,
# such as cortex-a72, which has no dot product of bytes.
set -euo pipefail

folder=$(realpath -m "${1:?Name a folder for the AArch64 Python.}")
shift
project=$(realpath "$(dirname "$0")/..")
root=$folder/root

if [ ! -e "$folder/ready" ]; then
    mkdir -p "$folder"/{lists/partial,cache/archives/partial} "$root"
    touch "$folder/status"
    apt=(
        apt-get -qq -y --no-install-recommends
        -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
        -o Dir::State::lists="$folder/lists" -o Dir::State::status="$folder/status"
        -o Dir::Cache="$folder/cache" -o Dir::Etc::parts=/dev/null
    )
    "${apt[@]}" update
    "${apt[@]}" --download-only install python3 libstdc++6
    for package in "$folder"/cache/archives/*.deb; do
        dpkg-deb --extract "$package" "$root"
    done
    version=$(readlink "$root/usr/bin/python3")
    python3 -m pip install --quiet --target "$folder/packages" --only-binary :all: \
        --python-version "${version#python}" --constraint "$project/constraints.txt" \
        --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 \
        --platform manylinux2014_aarch64 \
        numpy ml_dtypes llvmlite
    touch "$folder/ready"
fi

[ $# -gt 0 ] || set -- -m tests.digests
cd "$project"
PYTHONHOME=$root/usr PYTHONPATH=$project/src:$folder/packages RANVIER_CACHE_DIR=$folder/compiled \
    qemu-aarch64 -cpu "${QEMU_CPU:-neoverse-n1}" -L "$root" "$root/usr/bin/python3" "$@"
