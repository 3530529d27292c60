# Part of scripts/deps: tells cargo where the libraries are.

readonly CONFIG=.cargo/config.toml
readonly HEADER='# Written by scripts/deps, which never overwrites your edits. Checksum:'
readonly INCLUDED=multirail.toml

checksum() { cksum | cut -d ' ' -f 1; }

toml_string() {
    local text=${1//\\/\\\\}
    printf '"%s"' "${text//\"/\\\"}"
}

# The libraries' own .pc files will not do. ofi-libfabric-sys insists on exactly one directory of
# each kind, and hwlocality-sys links all that a static hwloc would need, installed or not.
pc_file() {
    cat <<EOF
Name: $1
Description: $1 as a shared library
Version: ${version[$1]}
Cflags: -I${include_dir[$1]// /\\ }
Libs: -L${lib_dir[$1]// /\\ } -l${1#lib}
EOF
}

# A linker sets the run-time search path for doctests too, and unlike rustflags it is not replaced
# by the user's RUSTFLAGS. The path is a RUNPATH, so LD_LIBRARY_PATH can choose another libfabric.
# It names EFA's folders even where they are absent, for what is built here and run on such a host.
linker() {
    local dir flags=(-Xlinker --enable-new-dtags)
    for dir in "${lib_dir[libfabric]}" "${lib_dir[hwloc]}"; do
        [[ $dir == /usr/lib* || $dir == /lib* || ${flags[-1]} == "$dir" ]] ||
            flags+=(-L "$dir" -Xlinker -rpath -Xlinker "$dir")
    done
    for dir in "${EFA_LIB_DIRS[@]}"; do
        flags+=(-Xlinker -rpath -Xlinker "$dir")
    done
    printf '#!/bin/sh\nexec %s %s "$@"\n' "$CC" "${flags[*]@Q}"
}

# libclang without clang has no stddef.h, so it falls back on the C compiler's headers.
compiler_includes() {
    # shellcheck disable=SC2086 # CC may hold several words.
    LC_ALL=C $CC -E -v -x c /dev/null 2>&1 |
        sed -n "/^#include <.*starts here/,/^End of search/s/^ \(.*\)/-idirafter '\1'/p" |
        paste -s -d ' '
}

# cargo_config DIRECTORY [MORE_PKG_CONFIG_PATH]
cargo_config() {
    cat <<EOF
[env]
PKG_CONFIG = $(toml_string "$pkg_config")
PKG_CONFIG_PATH = { value = $(toml_string "$1${2:+:$2}"), force = true }
LIBCLANG_PATH = { value = $(toml_string "$libclang_dir"), force = true }
BINDGEN_EXTRA_CLANG_ARGS = $(toml_string "$(compiler_includes)")

[target.$(cargo -vV | sed -n 's/^host: //p')]
linker = $(toml_string "$1/cc")
EOF
}

config_is_ours() {
    [[ $(head -n 1 "$CONFIG") == "$HEADER $(tail -n +2 "$CONFIG" | checksum)" ]]
}

# replace FILE MODE: writes standard input there in one step, unless nothing would change.
replace() {
    cat >"$1.$$"
    chmod "$2" "$1.$$"
    if [[ -f $1 && $(<"$1") == "$(<"$1.$$")" ]]; then rm "$1.$$"; else mv "$1.$$" "$1"; fi
}

# Writes the .pc files and the linker, and sets `dir` to their folder.
write_build_files() {
    # Named after its contents, because cargo rebuilds when a path changes, not the file there.
    dir=$DEPS/cargo-$({ pc_file libfabric; pc_file hwloc; linker; } | checksum)
    mkdir -p "$dir"
    pc_file libfabric | replace "$dir/libfabric.pc" 644
    pc_file hwloc | replace "$dir/hwloc.pc" 644
    linker | replace "$dir/cc" 755
}

configure_checkout() {
    local dir config
    write_build_files
    mkdir -p .cargo
    # The extension is abi3, so its build needs no Python. pyo3 would refuse one that is older than 3.10.
    config=$(cargo_config "$dir" | sed '/^\[env\]$/a PYO3_NO_PYTHON = "1"')
    if [[ ! -e $CONFIG ]] || config_is_ours; then
        printf '%s\n' "$HEADER $(checksum <<<"$config")" "$config" | replace "$CONFIG" 644
    elif grep . <<<"$config" | grep -vxFf "$CONFIG" >/dev/null; then
        die "$CONFIG is your own, so it was left as it is." \
            "Move your settings to ~/.cargo/config.toml and delete it, or give it these lines:" \
            "" "$config"
    fi
}

# This machine's paths get a file of their own, so that the project's config.toml can be committed.
configure_project() {
    local dir theirs='' config=$PROJECT/$CONFIG entry="{ path = \"$INCLUDED\", optional = true }"
    write_build_files
    mkdir -p "$PROJECT/.cargo"
    {
        echo "# Written for this machine by multirail's scripts/deps. Keep it out of version control."
        # The project's other dependencies may need what the user's own path has.
        cargo_config "$dir" "${PKG_CONFIG_PATH:-}"
    } | replace "$PROJECT/.cargo/$INCLUDED" 644
    say "Wrote $PROJECT/.cargo/$INCLUDED, which needs $DEPS to stay where it is"

    [[ ! -e $config ]] || theirs=$(<"$config")
    if [[ $theirs != *\"$INCLUDED\"* ]]; then
        ! grep -q '^ *include *=' <<<"$theirs" || die "$config has an include list. Add to it: $entry"
        printf '%s\n' "include = [$entry]" ${theirs:+"" "$theirs"} >"$config"
        say "Included it in $config"
    fi
    if grep -q '^ *linker *=' <<<"$theirs"; then
        say "warning: $config names its own linker, which will not record where the libraries are." \
            "Run your programs with LD_LIBRARY_PATH=${lib_dir[libfabric]}:${lib_dir[hwloc]}"
    fi
}
