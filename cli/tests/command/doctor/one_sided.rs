//! What RMA and GIN need.

use super::{Diagnosis, NCCL, add_nccl};
use crate::machine::Machine;

fn healthy() -> Machine {
    let machine = super::healthy();
    add_nccl(&machine, NCCL, "2.30.7", 6..=12);
    machine
}

#[test]
fn a_gdrcopy_that_is_missing_or_old_is_warned_of_and_fails_a_job_that_asks_for_gin() {
    for (variable, value, words) in [
        ("EFA_SIM_GDRAPI", "2.4", "library is version 2.4, and 2.5"),
        ("EFA_SIM_GDRDRV", "2.4", "driver is version 2.4, and 2.5"),
        ("EFA_SIM_GDRDRV", "none", "cannot open /dev/gdrdrv"),
    ] {
        Diagnosis::of(healthy().set(variable, value))
            .complaints(1)
            .has("one-sided warning", words);
    }
    let mut machine = healthy();
    machine.write("lib/multirail/libgdrapi.so.2", "");
    Diagnosis::of(machine.set("NCCL_GIN_TYPE", "2"))
        .complaints(1)
        .has("one-sided failed", "library cannot be loaded")
        .has("one-sided failed", "install GDRCopy 2.5");
}

#[test]
fn sendrecv_has_none_which_matters_only_to_a_job_that_asks() {
    let mut machine = healthy();
    machine.set("OFI_NCCL_PROTOCOL", "SENDRECV");
    Diagnosis::of(machine.set("NCCL_GIN_TYPE", "0")).has("one-sided skipped", "is SENDRECV");
    Diagnosis::of(machine.set("NCCL_GIN_TYPE", "2")).has("one-sided failed", "is SENDRECV");
}

#[test]
fn a_kind_of_gin_that_is_not_offered_is_named() {
    let mut machine = healthy();
    Diagnosis::of(machine.set("NCCL_GIN_TYPE", "2")).complaints(0);
    Diagnosis::of(machine.set("NCCL_GIN_TYPE", "5"))
        .complaints(1)
        .has("one-sided failed", "NCCL_GIN_TYPE=")
        .has("one-sided failed", "set it to 2");
}

#[test]
fn the_kind_is_read_as_nccl_reads_it_and_only_if_nccl_does() {
    Diagnosis::of(healthy().set("NCCL_GIN_TYPE", "0x2")).complaints(0);
    Diagnosis::of(healthy().set("NCCL_GIN_TYPE", "proxy"))
        .complaints(1)
        .has("one-sided warning", "is 0 to NCCL");
    Diagnosis::of(super::healthy().set("NCCL_GIN_TYPE", "5")).complaints(0);
}
