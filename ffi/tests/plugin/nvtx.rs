//! What a profiler is told through NVTX.

use std::collections::{BTreeMap, BTreeSet};
use std::{env, fs};

use crate::fork::in_a_forked_child;
use crate::job::Job;
use crate::rank::{Rank, library_path, pair};
use crate::setup::Setup;
use crate::traffic::{MIB, assert_usable, finish, poll};

fn tools_log() -> Option<String> {
    fs::read_to_string(env::var_os("NVTX_TOOL_LOG").unwrap()).ok()
}

/// What the tool has written down once two receives have been posted, and then filled.
fn with_profiler(switch: &str, check: impl FnOnce(&Rank, Option<String>)) {
    let (folder, tool) = (tempfile::tempdir().unwrap(), "libmultirail_nvtx_tool.so");
    let job = (Job::of(1).on(Setup::TCP).set("MULTIRAIL_NVTX", switch))
        .set("OFI_NCCL_EAGER_MAX_SIZE", "off")
        .set(
            "NVTX_INJECTION64_PATH",
            library_path().with_file_name(tool).display(),
        )
        .set("NVTX_TOOL_LOG", folder.path().join("log").display());
    job.run(|rank| {
        let context = rank.init()?;
        let (sender, receiver) = pair(&context, &context)?;
        let (from, mut into) = (sender.register(MIB)?, receiver.register(MIB)?);
        for size in [8, MIB] {
            let mut receive = poll(|| receiver.irecv(&mut [into.slot(..size, 0)]))?;
            finish(&mut poll(|| sender.isend(&from, ..size, 0))?)?;
            finish(&mut receive)?;
        }
        check(rank, tools_log());
        Ok(())
    });
}

#[test]
fn each_connection_has_ranges_for_its_sends_receives_advertisements_and_pieces() {
    with_profiler("on", |_, log| {
        let (log, mut ranges) = (log.unwrap(), BTreeMap::<_, Vec<usize>>::new());
        let mut categories = BTreeSet::new();
        for line in log
            .lines()
            .filter_map(|line| line.strip_prefix("range\tmultirail\t"))
        {
            let [category, name, bytes] = Vec::from_iter(line.split('\t')).try_into().unwrap();
            let name = name.split(" on rail ").next().unwrap();
            ranges.entry(name).or_default().push(bytes.parse().unwrap());
            categories.insert((name == "receive", category));
        }
        assert_eq!([&ranges["send"], &ranges["receive"]], [&[8, MIB]; 2]);
        assert_eq!(ranges["advertisement"].len(), 2);
        assert_eq!(ranges["piece"].iter().sum::<usize>(), 8 + MIB);
        let [(_, ours), (_, theirs)] = Vec::from_iter(categories).try_into().unwrap();
        assert!(ours != theirs && ours.starts_with("connection "), "{ours}");
    });
}

#[test]
fn a_profiler_hears_nothing_unless_that_is_asked_for() {
    with_profiler("", |_, log| assert_eq!(log, None));
}

/// Its parent may have been in the middle of a record, with locks held.
#[test]
fn a_forked_child_of_a_traced_process_runs_untraced() {
    with_profiler("on", |rank, log| {
        in_a_forked_child(|| assert_usable(&rank.init().unwrap()).unwrap());
        assert_eq!(tools_log().unwrap(), log.unwrap());
    });
}
