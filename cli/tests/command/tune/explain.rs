//! `--explain`.

use super::*;

#[test]
fn each_size_is_explained_by_the_first_source_that_has_a_usable_choice() {
    let mut machine = Machine::bare();
    let table = "allreduce,0,64K,tree,ll,-1,-1,-1\nallreduce,0,32K,nvls_tree,simple,4,4,32";
    machine.write("table.csv", table);
    machine
        .set("MULTIRAIL_TUNING", "table.csv")
        .set("OFI_NCCL_FORCE_PRODUCT_NAME", "p5.48xlarge");
    machine.add_mock_tuner("libnccl-tuner-ofi.so");
    let check = |machine: &Machine, nodes: u32, first: &str, second: &str| {
        let words =
            format!("--explain all_reduce --nodes {nodes} --min-bytes 32K --max-bytes 100K");
        let output = tune(machine, &words, 0);
        assert!(
            output.ends_with(&format!("from\n32 KiB {first}\n64 KiB {second}\n")),
            "{output}"
        );
    };
    let (ll, aws) = ("tree ll - the table, line 1", "tree simple 12 AWS's tuner");
    check(&machine, 1, ll, ll);
    // LL cannot cross `tcp`.
    check(&machine, 4, "nvls_tree simple 4 the table, line 2", aws);
    check(&machine, 2, "- simple - NCCL", "- simple - NCCL");
    check(
        machine.set("NCCL_ALGO", "ring;AllReduce:^NVLSTree;reduce:ring"),
        4,
        aws,
        aws,
    );
    check(
        machine.set("NCCL_ALGO", "Ring"),
        1,
        "- - - NCCL",
        "- - - NCCL",
    );

    let explain = "--explain allreduce --nodes 4";
    machine.write("table.csv", "allreduce,0");
    assert_has(&tune(&machine, explain, 1), "\"table.csv\", line 1");
    let output = tune(machine.set("NCCL_TUNER_PLUGIN", "none"), explain, 0);
    assert_has(&output, "MULTIRAIL_TUNING=\"table.csv\" has no effect");
}
