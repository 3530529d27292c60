# Part of the checks that build as another project would. Alike, they share what they compile.

export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$PWD/target}/packages
export CARGO_PROFILE_DEV_DEBUG=false CARGO_INCREMENTAL=0
