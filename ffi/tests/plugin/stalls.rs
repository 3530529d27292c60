//! What the log and the dump say of a request that waits too long.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use multirail_nccl_abi::client::log::Capture;
use serde_json::Value;

use crate::job::Job;
use crate::rank::pair;
use crate::setup::Setup;
use crate::traffic::{MIB, Plan, exchange, finish, poll, until};

fn job() -> Job {
    Job::of(1).on(Setup::TCP).set("MULTIRAIL_STALL_AFTER", "1s")
}

/// Waits for a warning with these words.
fn warning(log: &Capture, words: &str) -> String {
    let find = || log.warnings().into_iter().find(|line| line.contains(words));
    until(|| find().is_some());
    find().unwrap()
}

#[test]
fn one_line_tells_of_a_stall_and_one_of_its_end() {
    job().run(|rank| {
        let (context, log) = (rank.init()?, Capture::all_threads());
        let (sender, receiver) = pair(&context, &context)?;
        let (from, mut into) = (sender.register(MIB)?, receiver.register(MIB)?);
        poll(|| {
            assert!(sender.isend(&from, .., 0)?.is_none());
            Ok(log.warnings().pop())
        })?;
        let mut receive = poll(|| receiver.irecv(&mut [into.slot(.., 0)]))?;
        let mut send = poll(|| sender.isend(&from, .., 0))?;
        poll(|| Ok(send.test()?.then_some(())))?;
        finish(&mut receive)?;

        let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
        warning(&log, " is over ");
        let (host, [line, _end]) = (host.trim(), log.warnings().try_into().unwrap());
        for words in [
            &format!("Stall on {host}: send 0 of 1048576 bytes to {host} has waited 1."),
            " s: the peer has not posted the receive. Connection ",
            "4 of 4 rails in use (device 0: lo, lo, lo, lo)",
            &format!("`multirail trace {}`", std::process::id()),
        ] {
            assert!(line.contains(words), "{line}");
        }
        Ok(())
    });
}

#[test]
fn the_last_events_go_to_a_private_file_in_which_the_stalled_request_has_no_end() {
    let folder = tempfile::tempdir().unwrap();
    job()
        .set("MULTIRAIL_TRACE_DIR", folder.path().display())
        .run(|rank| {
            let (context, log) = (rank.init()?, Capture::all_threads());
            let comms = pair(&context, &context)?;
            exchange(&comms, Plan::once(&[MIB, 8]))?;
            let mut into = comms.1.register(100)?;
            let _receive = poll(|| comms.1.irecv(&mut [into.slot(.., 0)]))?;

            let line = warning(&log, "receive 2 of up to 100 bytes");
            let path = line.split_once("The last events go to ").unwrap().1;
            until(|| fs::exists(path).unwrap());
            let files = fs::read_dir(Path::new(path).parent().unwrap()).unwrap();
            assert_eq!(files.count(), 1);
            assert_eq!(
                fs::metadata(path).unwrap().permissions().mode() & 0o777,
                0o600
            );
            let trace: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
            let count = |phase: &str, name: &str| {
                let events = trace["traceEvents"].as_array().unwrap().iter();
                events
                    .filter(|it| it["ph"] == phase && it["name"] == name)
                    .count()
            };
            assert_eq!([count("b", "send"), count("e", "send")], [2, 2]);
            assert_eq!([count("b", "receive"), count("e", "receive")], [3, 2]);
            assert_eq!([count("i", "stalled"), count("M", "process_name")], [1, 2]);
            Ok(())
        });
}

#[test]
fn a_folder_that_cannot_be_written_is_named() {
    job()
        .set("MULTIRAIL_TRACE_DIR", "/proc/nowhere")
        .run(|rank| {
            let (context, log) = (rank.init()?, Capture::all_threads());
            let (_sender, receiver) = pair(&context, &context)?;
            let mut into = receiver.register(100)?;
            let _receive = poll(|| receiver.irecv(&mut [into.slot(.., 0)]))?;
            let line = warning(&log, "Cannot write /proc/nowhere/multirail-");
            assert!(line.contains("No such file"), "{line}");
            Ok(())
        });
}
