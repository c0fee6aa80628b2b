#!/bin/bash
# Checks the code in C for memory errors and leaks, in a copy of the tree. It takes some minutes.
#
#   benchmarks/sanitize.sh [PYTHON...]
#
# Each interpreter builds the extension with AddressSanitizer and UndefinedBehaviorSanitizer, and exercises it
# on stand-ins for torch's classes. One that has torch and pytest also runs the recorder's tests that way, and
# a million ops on an ordinary build, where it counts references and memory.
set -euo pipefail

copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cd "$(dirname "$0")/.."
cp -r wedgewatch tests pyproject.toml "$copy"
cd "$copy"
rm -f wedgewatch/*/*.so
export PYTHONPATH=$copy WEDGEWATCH_STAMP=c

build() {
    local include
    include=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
    set -- -shared -fPIC -g -fvisibility=hidden -Wall -Wextra -Werror "$@" -isystem "$include"
    gcc "$@" wedgewatch/recorder/c/all.c -o wedgewatch/recorder/_stamp.so
    gcc "$@" wedgewatch/evidence/_columns.c -o wedgewatch/evidence/_columns.so
}

# libstdc++ must be loaded early, or the sanitizer fails at torch's first C++ exception. CPython and torch
# never free some memory, so leaks are counted apart. Reports go to files, since tests hide their jobs' output.
sanitized() {
    LD_PRELOAD="$(gcc -print-file-name=libasan.so) $(gcc -print-file-name=libstdc++.so)" PYTHONMALLOC=malloc \
        ASAN_OPTIONS="detect_leaks=0:log_path=$copy/report" UBSAN_OPTIONS="log_path=$copy/report" "$@" ||
        { cat "$copy"/report.* 2>/dev/null; exit 1; }
    if cat "$copy"/report.* 2>/dev/null; then exit 1; fi
}

for python in "${@:-python}"; do
    build -O1 -fno-omit-frame-pointer -fsanitize=address,undefined -fno-sanitize-recover=all
    sanitized "$python" tests/stamp/stamp_exercise.py 2000
    if "$python" -c 'import pytest, torch' 2>/dev/null; then
        sanitized "$python" -m pytest -q tests/test_table.py tests/test_recorder.py tests/stamp/test_stamp_on_torch.py
        build -O3
        "$python" tests/stamp/stamp_hazards.py 1000000
    fi
done
echo "no report from the sanitizers, and no leak"
