//! The tuning that a job would get.

use super::{Diagnosis, NCCL, add_nccl, healthy};
use crate::machine::Machine;

#[test]
fn the_sources_are_named_in_their_order_and_a_bad_table_fails() {
    let mut machine = healthy();
    let table = machine.write("table.csv", "allreduce,0,8,ring,ll,-1,-1,-1");
    machine
        .set("MULTIRAIL_TUNING", table)
        .set("OFI_NCCL_FORCE_PRODUCT_NAME", "p5.48xlarge");
    machine.add_mock_tuner("libnccl-tuner-ofi.so");
    Diagnosis::of(&machine)
        .has("tuning ok", "table.csv\"), then AWS's tuner")
        .has("tuning ok", "NCCL_PROTO is left alone: the NICs keep");

    machine.write("table.csv", "\nallreduce,0,8");
    Diagnosis::of(&machine).has("tuning failed", "table.csv\", line 2: expected 8 to 10");
    machine.write("table.csv", "");
    Diagnosis::of(&machine).has("tuning warning", "has no rows");
}

#[test]
fn another_tuner_brings_the_variable_back_and_leaves_the_table_unused() {
    let mut machine = Machine::installed();
    add_nccl(&machine, NCCL, "2.27.5", 6..=10);
    let table = machine.write("table.csv", "allreduce,0,8,ring,ll,-1,-1,-1");
    machine
        .set("MULTIRAIL_TUNING", table)
        .set("NCCL_NET", "Libfabric");
    Diagnosis::of(&machine)
        .complaints(1)
        .has("efa warning", "no EFA")
        .has("tuning ok", "only inside a host");

    machine.add_mock_tuner("libnccl-tuner.so");
    Diagnosis::of(&machine)
        .complaints(2)
        .has("tuning ok", "NCCL_PROTO is set to simple")
        .has("tuning warning", "has no effect");
}

#[test]
fn a_tuner_must_load_and_awss_must_understand_the_values() {
    let mut machine = healthy();
    machine
        .set("OFI_NCCL_MIN_STRIPE_SIZE", "128K")
        .set("OFI_NCCL_USE_LOW_LATENCY_TC", "Yes");
    machine
        .set("OFI_NCCL_SITE_NOTE", "yes")
        .set("OFI_NCCL_EXCLUDE_TCP_IF", "")
        .set("OFI_NCCL_PROTOCOL", "RDMA")
        .set("OFI_NCCL_CQ_SIZE", "12288");
    Diagnosis::of(machine.set("NCCL_TUNER_PLUGIN", "other"))
        .complaints(1)
        .has("tuning warning", "names no library that loads");
    machine.add_mock_tuner("libnccl-tuner-other.so");
    Diagnosis::of(&machine).complaints(0);

    machine.add_mock_tuner("libnccl-tuner-ofi.so");
    Diagnosis::of(machine.set("NCCL_TUNER_PLUGIN", "ofi"))
        .complaints(2)
        .has("tuning failed", "OFI_NCCL_MIN_STRIPE_SIZE")
        .has("tuning failed", "OFI_NCCL_USE_LOW_LATENCY_TC");
}
