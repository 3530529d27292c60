//! A limit is the fix for what it causes, at whichever step that shows.

use std::os::unix::fs::symlink;

use super::Diagnosis;
use crate::machine::Machine;
use crate::process::{assert_has, run};

#[test]
fn a_low_limit_on_open_files_is_never_blamed_on_the_host() {
    let mut machine = Machine::installed();
    machine.set("OFI_NCCL_FORCE_NUM_RAILS", "4");
    symlink("/proc/self/limits", machine.place("proc/self/limits")).unwrap();
    let under = |limit: u8| {
        let script = format!("ulimit -n {limit} && exec multirail doctor --json --timeout 9s");
        let mut shell = machine.command("/bin/sh");
        shell.args(["-c", &script]);
        shell
    };
    // It may show as an I/O error, or under its own name.
    for limit in [12, 16] {
        let (stdout, stderr) = run(&mut under(limit), 1);
        let said = stdout + &stderr;
        assert_has(&said, "ulimit -n 65536");
        assert!(
            !said.contains("reboot") && !said.contains(" again"),
            "{said}"
        );
    }
    assert_has(&run(&mut under(6), 1).1, "Fix: ulimit -n 65536");
    Diagnosis::by(&mut under(200)).has("open-files warning", "limited to 200");
}
