//! An `init` that succeeds promises support, so a host that lacks something declines there.

use multirail_nccl_abi::client::log::Capture;
use multirail_nccl_abi::client::{Plugin, Result};
use multirail_nccl_abi::rma::Version;
use multirail_nccl_abi::{LogLevel, ResultCode};

use super::member::P5_GPU;
use crate::job::{GDRCOPY, Job, finish_all};
use crate::setup::Setup;
use crate::traffic::assert_usable;

/// NCCL tries more than one table. Together they must log one line, which is no warning.
fn assert_declines(plugin: &Plugin, words: &str) -> Result<()> {
    let log = Capture::this_thread();
    for version in Version::ALL {
        let error = plugin.rma(Some(version))?.init(1).unwrap_err();
        assert_eq!(error.code(), Some(ResultCode::INVALID_USAGE));
    }
    let [line] = log.lines().try_into().unwrap();
    assert_eq!(line.level, LogLevel::INFO);
    let has_all = ["(RMA and GIN) are off", words].map(|it| line.text.contains(it));
    assert_eq!(has_all, [true; 2], "{line:?} lacks {words:?}");
    Ok(())
}

#[test]
fn a_host_that_lacks_something_says_what_in_one_line_and_carries_collectives() {
    const NO_LIBRARY: &str = "GDRCopy's library cannot be loaded";
    let p5 = |variable, value| Job::of(1).on(P5_GPU).set(variable, value);
    let cases = [
        (Job::of(1).on(P5_GPU), NO_LIBRARY),
        (
            p5("EFA_SIM_GDRAPI", "2.4"),
            "library is version 2.4, and 2.5 is needed",
        ),
        (
            p5("EFA_SIM_GDRDRV", "2.4"),
            "driver is version 2.4, and 2.5 is needed",
        ),
        (p5("EFA_SIM_GDRDRV", "none"), "cannot open /dev/gdrdrv"),
        (
            p5("EFA_SIM_GPU", "none").on(Setup::P5),
            "GPUDirect RDMA is off",
        ),
        (Job::of(1).on(Setup::P4D), "NICs that have RDMA writes"),
        (
            Job::of(1).on(Setup::TCP_SENDRECV),
            "the protocol is SENDRECV",
        ),
    ];
    finish_all(cases.map(|(job, words)| {
        job.set("OFI_NCCL_ABORT_ON_ERROR", 1).start(|rank| {
            if words == NO_LIBRARY {
                // An empty file also hides any library that this machine has.
                rank.tell(GDRCOPY, &[]);
            }
            let plugin = rank.load();
            let context = plugin.init(1)?;
            assert_declines(&plugin, words)?;
            assert_usable(&context)
        })
    }));
}

#[test]
fn init_declines_if_nccl_chose_another_net_plugin() {
    Job::of(1).run(|rank| {
        let plugin = rank.load();
        assert_declines(&plugin, "NCCL is not using multirail's net plugin")?;
        let _net = plugin.init(2)?;
        plugin.rma(None)?.init(2)?.finalize()
    });
}
