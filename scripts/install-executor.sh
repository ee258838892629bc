#!/usr/bin/env bash
# Builds a Python environment for executors with uv, and marks it ready once it imports.
#
#   install-executor.sh FOLDER PYTHON REQUIREMENTS [PREFERRED [-- ARGUMENT...]]
#
# PYTHON is an interpreter's path or a version such as 3.11. REQUIREMENTS is a requirements file.
# PREFERRED lists name==version lines to keep to wherever the requirements allow. An ARGUMENT is
# one more file for uv to read, such as a pyproject.toml, or an --option=value of `uv pip`.
# Any number of copies may run at once. A ready environment is left alone, and a half-built one is
# built again. uv reads its usual settings: UV_* variables, and uv.toml from the working folder up.
set -euo pipefail

say() { printf 'install-executor: %s\n' "$*" >&2; }
fail() { say "$@"; exit 1; }

if (($# < 3)) || [[ ${5:---} != -- ]]; then
    say "usage: install-executor.sh FOLDER PYTHON REQUIREMENTS [PREFERRED [-- ARGUMENT...]]"
    exit 2
fi
folder=${1%/} python=$2 requirements=$3 preferred=${4:-/dev/null}
options=(--quiet) files=("$requirements" "$preferred") to_compile=(-) to_install=(--requirements=-)
for argument in "${@:6}"; do
    case $argument in
    -*) options+=("$argument") ;;
    *) files+=("$argument") to_compile+=("$argument") to_install+=("--requirements=$argument") ;;
    esac
done
[[ $folder == /* ]] || folder=$PWD/$folder
[[ -r $requirements ]] || fail "cannot read the requirements file $requirements"
[[ -r $preferred ]] || fail "cannot read the preferred versions in $preferred"

wanted="$python $(cat -- "${files[@]}" | cksum)"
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
# uv's resolution may hold a URL's password, so it stays out of the folder, which is kept.
private=${TMPDIR:-/tmp}/flame-install-$$-$RANDOM
mkdir -m 700 "$scratch" "$private"
trap 'rm -rf "$scratch" "$private"' EXIT

uv=${FLAME_UV:-$(command -v uv || true)}
if [[ -z $uv || (-z ${FLAME_UV:-} && $("$uv" --version) =~ ^uv\ 0\.([0-9]|1[0-2])\.) ]]; then
    say "found no uv of version 0.13 or later; getting it with pip"
    "$any_python" -m pip install --quiet --quiet --target "$scratch/uv" "uv>=0.13" >&2 ||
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
resolved=$private/resolved.txt
resolve() {
    cat -- "$preferred" >"$resolved"
    "$uv" pip compile --python "$folder/bin/python" --no-header --no-universal --annotate \
        --annotation-style=line --emit-index-url --emit-find-links --output-file "$resolved" \
        "${options[@]}" "${to_compile[@]}" <"$requirements" >/dev/null
}
# From the same files, since they say where each package comes from. The resolution adds versions.
install() {
    local line local_folders=()
    while IFS= read -r line; do
        line=${line#-e } line=${line%%  *# via*}
        # uv rebuilds a folder whose code has changed only when it is named on the command line.
        case $line in /* | ./* | ../* | file:* | *" @ file:"*) local_folders+=("$line") ;; esac
    done <"$resolved"
    "$uv" pip install --python "$folder/bin/python" --no-editable --no-verify-hashes \
        --constraints <(grep -Eo '^[[:alnum:]._-]+==[^ ;]+' "$resolved" || true) \
        "${options[@]}" "${to_install[@]}" ${local_folders[@]+"${local_folders[@]}"} <"$requirements"
}
# Offline, uv takes an index that it has not cached for one that lacks the package, and goes on to
# the next: a public package could stand in for a private one. A git branch may have moved, too.
cache_will_do() {
    local kinds='(extra-)?index-url|find-links'
    ! grep -qx -e --no-index "$requirements" || kinds=find-links
    (($(grep -Ec "^--($kinds) https?:" "$resolved") < 2)) && ! grep -q 'git+' "$resolved"
}
if ! (export UV_OFFLINE=1 && resolve && cache_will_do && install) 2>/dev/null; then
    { resolve && install; } >&2 || fail "uv could not install the requirements, for the reason above."
fi
"$uv" pip list --quiet --python "$folder/bin/python" --format=freeze >"$folder/flame-resolved.txt"
# uv records each direct URL less its password, but with its query, which may be a signed token.
for record in "$folder"/lib/*/site-packages/*.dist-info/direct_url.json; do
    [[ ! -f $record ]] || { sed -E 's/\?[^"#]*//' "$record" >"$private/url" && mv "$private/url" "$record"; }
done

"$folder/bin/python" -I - "$requirements" "$resolved" >&2 <<'PYTHON' || fail "the environment does not import."
"""Imports the module that each named requirement is known by."""
import importlib, importlib.metadata, re, sys

def canonical(name):
    return re.sub(r"[-_.]+", "_", name).lower()

lines = open(sys.argv[1], encoding="utf-8", errors="replace").read().splitlines()
lines += [x for x in open(sys.argv[2], encoding="utf-8") if re.search(r"# via.*(-r |\.toml\))", x)]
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
