# shellcheck shell=bash
# Source this to make the shared libraries of a Python environment and a project loadable.
#
#   FLAME_PYTHON   the environment's interpreter (default: python3 on PATH)
#   FLAME_CODE     the project's folder (optional)
#
# It appends folders of symbolic links to the library path, after your own entries. Sourcing it
# again changes nothing. link_libraries.py, beside this file, says which libraries get a link.

_flame_append() {
    local name=LD_LIBRARY_PATH rest entry joined=
    [[ $OSTYPE != darwin* ]] || name=DYLD_FALLBACK_LIBRARY_PATH
    rest=${!name:-}:$1:
    while [[ -n $rest ]]; do
        entry=${rest%%:*} rest=${rest#*:}
        # An empty entry would mean the working folder.
        [[ -z $entry || :$joined: == *":$entry:"* ]] || joined=${joined:+$joined:}$entry
    done
    export "$name=$joined"
}

# Prints a folder that only this user can write, for links that have no home of their own.
_flame_link_cache() {
    local cache=${FLAME_CACHE_DIR:-${XDG_CACHE_HOME:-${HOME:-/dev/null}/.cache}/flame}/libraries
    [[ $cache == /* ]] || cache=$PWD/$cache
    # The loader splits its path at colons and semicolons.
    if [[ $cache == *[:\;]* ]] || ! (umask 077 && mkdir -p "$cache") 2>/dev/null ||
        [[ ! -w $cache ]]; then
        cache=${TMPDIR:-/tmp}/flame-$UID
        (umask 077 && mkdir -p "$cache/libraries") && [[ -O $cache && ! -L $cache ]] || return
        cache=$cache/libraries
    fi
    printf '%s\n' "$cache"
}

# Links are fresh until a package is added to or removed from a folder that was searched.
_flame_is_fresh() {
    local searched
    [[ -f $1/.searched ]] || return
    while IFS= read -r searched; do
        [[ ! $searched -nt $1/.searched ]] || return
    done <"$1/.searched"
}

_flame_env() {
    local linker python prefix cache links sum
    linker=$(dirname "${BASH_SOURCE[0]}")/link_libraries.py
    python=$(command -v "${FLAME_PYTHON:-python3}") || {
        echo "flame-env: no interpreter at ${FLAME_PYTHON:-python3}. Set FLAME_PYTHON." >&2
        return 1
    }
    [[ $python == /* ]] || python=$PWD/$python
    cache=$(_flame_link_cache) || {
        echo "flame-env: found no private folder for links. Set FLAME_CACHE_DIR." >&2
        return 1
    }

    if [[ -n ${FLAME_CODE:-} && -n $(find "$FLAME_CODE/" -name '.?*' -prune -o \
        \( -name '*.so' -o -name '*.so.[0-9]*' -o -name '*.dylib' \) -print -quit) ]]; then
        sum=$(cd "$FLAME_CODE" && pwd | cksum)
        links=${FLAME_CODE_LINKS:-$cache/code-${sum%% *}}
        "$python" -I "$linker" "$links" "$FLAME_CODE" || return
        _flame_append "$links"
    fi

    prefix=${python%/*/*}
    links=$prefix/flame-libraries
    if [[ ! -f $prefix/flame-ready || $links == *[:\;]* ]] ||
        { [[ ! -w $prefix ]] && ! _flame_is_fresh "$links"; }; then
        sum=$(cksum <<<"$python")
        links=$cache/python-${sum%% *}
    fi
    _flame_is_fresh "$links" || "$python" -E "$linker" "$links" || return
    _flame_append "$links"
}

_flame_env
