# Part of scripts/deps: environments under .deps/, from conda-forge alone.

conda_tool() {
    # An activated shell has these as functions, and names the program in a variable.
    local tool
    for tool in micromamba mamba conda "${MAMBA_EXE:-}" "${CONDA_EXE:-}"; do
        type -P "$tool" && return
    done
}

# conda_environment NAME ARGUMENT...
# Makes .deps/NAME unless it is up to date. Returns 1 if there is no tool to do it with.
conda_environment() {
    local prefix=$DEPS/$1 tool
    shift
    # Written last, so an interrupted install starts over. An environment cannot be moved, so the
    # stamp has its place as well as its packages.
    local stamp=$prefix/.complete contents="$prefix $*"
    [[ -f $stamp && $(<"$stamp") == "$contents" ]] && return

    tool=$(conda_tool) || return 1
    say "Installing into $prefix: $*"
    rm -rf "$prefix"
    mkdir -p "$DEPS"
    "$tool" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@" >&2 ||
        die "${tool##*/} could not install $*"
    echo "$contents" >"$stamp"
}
