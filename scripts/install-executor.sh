#!/usr/bin/env bash
# Builds a Python environment for executors with uv, and marks it ready once it imports.
#
#   install-executor.sh FOLDER PYTHON REQUIREMENTS [PREFERRED]
#
# PYTHON is an interpreter's path or a version such as 3.11. REQUIREMENTS is a requirements file.
# PREFERRED lists name==version lines to keep to wherever the requirements allow.
# Any number of copies may run at once. A ready environment is left alone, and a half-built one is
# built again. uv reads its usual settings: UV_* variables, and uv.toml from the working folder up.
set -euo pipefail

say() { printf 'install-executor: %s\n' "$*" >&2; }
fail() { say "$@"; exit 1; }

if (($# < 3 || $# > 4)); then
    say "usage: install-executor.sh FOLDER PYTHON REQUIREMENTS [PREFERRED]"
    exit 2
fi
folder=${1%/} python=$2 requirements=$3 preferred=${4:-/dev/null}
[[ $folder == /* ]] || folder=$PWD/$folder
[[ -r $requirements ]] || fail "cannot read the requirements file $requirements"
[[ -r $preferred ]] || fail "cannot read the preferred versions in $preferred"

wanted="$python $(cat -- "$requirements" "$preferred" | cksum)"
is_ready() {
    [[ -x $folder/bin/python && -f $folder/flame-ready && $(<"$folder/flame-ready") == "$wanted" ]]
}
is_ready && exit 0

# Some Python for odd jobs; the environment's own may not exist yet.
if [[ -x $python ]]; then any_python=$python; else any_python=python3; fi

if ! { mkdir -p "$(dirname "$folder")" && : >>"$folder.install"; } 2>/dev/null; then
    fail "cannot write beside $folder. Choose a writable folder (FLAME_CACHE_DIR, for flame)."
fi
# The kernel frees this lock when its holders die, so a killed install never blocks the next.
exec 9>>"$folder.install"
if command -v flock >/dev/null; then
    flock 9
else
    "$any_python" -c 'import fcntl; fcntl.flock(9, fcntl.LOCK_EX)'
fi
is_ready && exit 0

if [[ -d $folder && ! -e $folder/flame-owned && -n $(ls -A "$folder") ]]; then
    fail "$folder holds files that this script did not put there. Choose a new or empty folder."
fi
mkdir -p "$folder"
: >"$folder/flame-owned"
rm -f "$folder/flame-ready"
find "$folder" -mindepth 1 -maxdepth 1 ! -name flame-owned -exec rm -rf {} +

scratch=$folder/flame-scratch
mkdir "$scratch"
trap 'rm -rf "$scratch"' EXIT

uv=${FLAME_UV:-$(command -v uv || true)}
if [[ -z $uv ]]; then
    say "uv was not found; getting it with pip"
    "$any_python" -m pip install --quiet --quiet --target "$scratch/uv" uv >&2 ||
        fail "pip could not install uv. Install uv yourself, and put it on PATH or in FLAME_UV."
    uv=$scratch/uv/bin/uv
fi

uv_cache=$("$uv" cache dir --color never)
if ! { mkdir -p "$uv_cache" && : >>"$uv_cache/.lock"; } 2>/dev/null; then
    say "uv's cache $uv_cache is read-only; going on without it"
    export UV_CACHE_DIR=$scratch/cache
fi

# uv copies by itself where it cannot link, as when its cache is on another file system.
"$uv" venv --quiet --no-project --allow-existing --python "$python" "$folder" >&2

# uv keeps to the versions that it finds in the output file, unless a requirement forbids them.
# Both files go by standard input or a bare name, since uv splits some paths at their spaces.
install() {
    cat -- "$preferred" >"$folder/flame-resolved.txt"
    "$uv" pip compile --quiet --python "$folder/bin/python" --no-header --no-annotate \
        --emit-index-url --emit-find-links --output-file "$folder/flame-resolved.txt" "$@" \
        - <"$requirements" >/dev/null || return
    grep -x -e --no-index -- "$requirements" >>"$folder/flame-resolved.txt" || true  # uv drops it.
    # uv rebuilds a local folder whose code has changed only when it is named on the command line.
    local line local_folders=()
    while IFS= read -r line; do
        case $line in /* | ./* | ../* | file:* | *" @ file:"*) local_folders+=("$line") ;; esac
    done <"$folder/flame-resolved.txt"
    "$uv" pip install --quiet --python "$folder/bin/python" "$@" \
        ${local_folders[@]+"${local_folders[@]}"} --requirements - <"$folder/flame-resolved.txt"
}
# The cache goes first: it is quicker, and needs no network. A git branch may have moved, though.
if grep -q 'git+' -- "$requirements" || ! install --offline 2>/dev/null; then
    install >&2 || install --offline 2>/dev/null ||
        fail "uv could not install the requirements, for the reason above."
fi

"$folder/bin/python" -I - "$requirements" >&2 <<'PYTHON' || fail "the environment does not import."
"""Imports the module that each named requirement is known by."""
import importlib, importlib.metadata, re, sys

def canonical(name):
    return re.sub(r"[-_.]+", "_", name).lower()

lines = open(sys.argv[1], encoding="utf-8").read().splitlines()
named = {canonical(match[0]) for line in lines if (match := re.match(r"\w[\w.-]*", line))}
for module, owners in sorted(importlib.metadata.packages_distributions().items()):
    if canonical(module) in named & {canonical(owner) for owner in owners}:
        try:
            importlib.import_module(module)
        except (ImportError, OSError) as error:
            # flame-env.sh has not run yet: it is what makes such a library loadable.
            if not re.search("cannot open shared object file|Library not loaded|dlopen", str(error)):
                raise
PYTHON

printf '%s\n' "$wanted" >"$scratch/ready"
mv "$scratch/ready" "$folder/flame-ready"
