# Part of scripts/install and scripts/dist: what an installation holds, and where.

# Installed under these names, of which each is ours alone.
readonly PLUGIN=lib/libnccl-net-multirail.so
readonly COMMAND=bin/multirail HELPER=bin/multirail-helper
readonly OWN_FOLDER=lib/multirail DOCS=share/doc/multirail
declare -rA COMPLETIONS=(
    [bash]=share/bash-completion/completions/multirail
    [fish]=share/fish/vendor_completions.d/multirail.fish
    [zsh]=share/zsh/site-functions/_multirail
)
# shellcheck disable=SC2034 # For scripts/install.
readonly INSTALLED=("$PLUGIN" "$COMMAND" "$HELPER" "$OWN_FOLDER" "$DOCS" "${COMPLETIONS[@]}")

# Other packages have files of the last three names, so these links stay in our own folder.
readonly LINKS=(libnccl-net-multirail.so libnccl-net.so libnccl-net-ofi.so librccl-net.so)

DEPS=$(pwd -P)/.deps
readonly DEPS

die() { printf '%s\n' "error: $1" "${@:2}" >&2; exit 1; }

# stage BUILT_FOLDER NEW_FOLDER
# Makes an installation that works wherever it is put, and needs nothing of the checkout.
stage() {
    local built=$1 tree=$2 name
    for name in libnccl_net_multirail.so multirail multirail-helper; do
        [[ -f $built/$name ]] || die "there is no $built/$name. Run: make build"
    done
    mkdir -p "$tree"/{bin,"$OWN_FOLDER","$DOCS"/docs}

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

    for name in "${!COMPLETIONS[@]}"; do
        mkdir -p "$tree/${COMPLETIONS[$name]%/*}"
        "$tree/$COMMAND" completions "$name" >"$tree/${COMPLETIONS[$name]}"
    done
    install -m 644 LICENSE README.md CHANGELOG.md CONTRIBUTING.md SAFETY.md "$tree/$DOCS"
    install -m 644 docs/*.md "$tree/$DOCS/docs"
}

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
