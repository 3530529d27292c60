# Part of the checks of an installation: a folder to work in, loopback, and a way to hide the checkout.

readonly CHECKOUT=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

export FI_PROVIDER=tcp FI_TCP_IFACE=lo
unset "${!NCCL_@}" "${!OFI_NCCL_@}" "${!MULTIRAIL_@}" LD_LIBRARY_PATH

fail() { echo "FAILED: $*" >&2; exit 1; }

# away COMMAND...: runs it with an empty folder in place of the checkout.
if unshare --map-root-user --mount mount -t tmpfs none /opt 2>/dev/null; then
    readonly CAN_HIDE=1
    # shellcheck disable=SC2016
    away() { unshare --map-root-user --mount sh -ec 'cd /; mount -t tmpfs none "$0"; exec "$@"' "$CHECKOUT" "$@"; }
else
    readonly CAN_HIDE=
    echo "SKIPPED hiding the checkout and pretending to have EFA: this user can have no mount namespace"
    away() { (cd / && "$@"); }
fi
