# Part of scripts/install, scripts/dist and scripts/check-c: what an installation holds, and where.

# Installed under these names, of which each is ours alone.
readonly PLUGIN=lib/libnccl-net-multirail.so
readonly COMMAND=bin/multirail HELPER=bin/multirail-helper
readonly C_LIBRARY=lib/libmultirail.so.0 C_LINK=lib/libmultirail.so
readonly C_HEADER=include/multirail.h C_PACKAGE=lib/pkgconfig/multirail.pc
readonly OWN_FOLDER=lib/multirail DOCS=share/doc/multirail
declare -rA COMPLETIONS=(
    [bash]=share/bash-completion/completions/multirail
    [fish]=share/fish/vendor_completions.d/multirail.fish
    [zsh]=share/zsh/site-functions/_multirail
)
# shellcheck disable=SC2034 # For scripts/install.
readonly INSTALLED=(
    "$PLUGIN" "$COMMAND" "$HELPER" "$OWN_FOLDER" "$DOCS" "${COMPLETIONS[@]}"
    "$C_LIBRARY" "$C_LINK" "$C_HEADER" "$C_PACKAGE"
)

# What NCCL and RCCL look for when NCCL_NET_PLUGIN is unset, `multirail` or `ofi`. Other packages have
# some of these names, so the links stay in our own folder.
readonly LINKS=(lib{nccl,rccl}-net{,-multirail,-ofi}.so)

DEPS=$(pwd -P)/.deps
readonly DEPS

die() { printf '%s\n' "error: $1" "${@:2}" >&2; exit 1; }

# stage BUILT_FOLDER NEW_FOLDER
# Makes an installation that works wherever it is put, and needs nothing of the checkout.
stage() {
    local built=$1 tree=$2 name
    for name in libnccl_net_multirail.so libmultirail_c.so multirail multirail-helper; do
        [[ -f $built/$name ]] || die "there is no $built/$name. Run: make build"
    done
    mkdir -p "$tree"/{bin,"$OWN_FOLDER","$DOCS"}

    # shellcheck disable=SC2016 # The dynamic loader expands $ORIGIN.
    {
        # Loaded through a link, the plugin's origin is the link's folder.
        add_binary "$tree" "$built/libnccl_net_multirail.so" "$PLUGIN" '$ORIGIN/multirail/bundled:$ORIGIN/bundled'
        add_binary "$tree" "$built/multirail-helper" "$HELPER" '$ORIGIN/../lib/multirail/bundled'
        add_binary "$tree" "$built/multirail" "$COMMAND" ''
    }
    chmod 644 "$tree/$PLUGIN"
    for name in "${LINKS[@]}"; do
        ln -s "../${PLUGIN##*/}" "$tree/$OWN_FOLDER/$name"
    done
    stage_c "$built" "$tree" "$(version_in "$tree")"

    for name in "${!COMPLETIONS[@]}"; do
        mkdir -p "$tree/${COMPLETIONS[$name]%/*}"
        "$tree/$COMMAND" completions "$name" >"$tree/${COMPLETIONS[$name]}"
    done
    install -m 644 LICENSE README.md CHANGELOG.md CONTRIBUTING.md SAFETY.md "$tree/$DOCS"
    cp -R --no-preserve=mode docs "$tree/$DOCS"
    # What the pages link to, where they expect it.
    for name in testing/efa-sim/README.md bindings/c/{include/multirail.h,examples/*} bindings/python/examples/*.py; do
        install -D -m 644 "$name" "$tree/$DOCS/$name"
    done
}

# stage_c BUILT_FOLDER TREE VERSION: adds the C library, its header and its example.
stage_c() {
    local tree=$2
    install -D -m 644 bindings/c/include/multirail.h "$tree/$C_HEADER"
    install -D -m 644 -t "$tree/$DOCS/examples/c" bindings/c/examples/*
    mkdir -p "$tree/${C_PACKAGE%/*}"
    sed "s/@VERSION@/$3/" bindings/c/multirail.pc.in >"$tree/$C_PACKAGE"
    # shellcheck disable=SC2016 # The dynamic loader expands $ORIGIN.
    add_binary "$tree" "$1/libmultirail_c.so" "$C_LIBRARY" '$ORIGIN/multirail/bundled'
    chmod 644 "$tree/$C_LIBRARY"
    ln -s "${C_LIBRARY##*/}" "$tree/$C_LINK"
}

version_in() { "$1/$COMMAND" --version | cut -d ' ' -f 2; }

# add_binary TREE FILE PLACE SEARCH_PATH
# What FILE loads from .deps/ is bundled, and sought at SEARCH_PATH when no other folder has it.
add_binary() {
    local tree=$1 file=$2 copy=$1/$3 bundled=$4 folder library folders kept=() uses_deps=
    strip --strip-debug -o "$copy" "$file"
    chmod 755 "$copy"

    IFS=: read -ra folders <<<"$(LC_ALL=C readelf -d "$file" | sed -n 's/.*(RUNPATH).*: \[\(.*\)\]$/\1/p')"
    for folder in "${folders[@]}"; do
        if [[ $(realpath -m "$folder") == "$DEPS"/* ]]; then uses_deps=1; else kept+=("$folder"); fi
    done
    [[ $uses_deps ]] || return 0

    while read -r library; do
        # Every host has its own libgcc_s.
        [[ $(realpath "${library%/*}") != "$DEPS"/* || $library == */libgcc_s.* ]] || bundle "$tree" "$library"
    done < <(env -u LD_LIBRARY_PATH ldd "$file" | sed -n 's/.* => \(.*\) (0x[0-9a-f]*)$/\1/p')
    "$DEPS/build/bin/patchelf" --set-rpath "$(IFS=: && echo "${kept[*]}${bundled:+:$bundled}")" "$copy"
}

# bundle TREE LIBRARY: copies a library of conda's, with its licence. Each finds the others beside it.
bundle() {
    local name=${2##*/} record package
    install -D -m 644 "$2" "$1/$OWN_FOLDER/bundled/$name"
    record=$(grep -lF "\"lib/$name\"" "$DEPS"/build/conda-meta/*.json | head -n 1)
    package=$1/$DOCS/bundled/$(basename "$record" .json)
    [[ ! -d $package ]] || return 0
    mkdir -p "$package"
    field() { sed -n "s/^ *\"$1\": \"\(.*\)\",\?$/\1/p" "$record"; }
    field license >"$package/SPDX"
    # `conda clean` removes the texts.
    local texts
    texts=$(field extracted_package_dir)/info/licenses
    [[ ! -d $texts ]] || cp -R --no-preserve=mode "$texts/." "$package"
}
