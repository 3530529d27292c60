//! What launch scripts and health checks go by: the plugin's name, and the words in its log.

use std::env;
use std::ffi::CString;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use multirail_nccl_abi::client::log::Capture;
use multirail_nccl_abi::{ResultCode, Version};

use crate::job::Job;
use crate::platforms::on_ec2;
use crate::rank::{Rank, library_path, pair};
use crate::raw::{assert_logged, assert_refused};
use crate::setup::Setup;
use crate::traffic::{assert_usable, finish, poll};

#[test]
fn the_plugin_has_the_name_that_nccl_net_asks_for_before_any_call() {
    for (asked, name) in [
        ("libfabric", c"Libfabric"),
        ("aws LIBFABRIC", c"AWS Libfabric"),
        ("ofi", c"OFI"),
        ("MultiRail", c"multirail"),
        (" ofi\r", c" OFI\r"),
        ("Socket", c"Libfabric"),
        ("", c"Libfabric"),
    ] {
        Job::of(1).set("NCCL_NET", asked).run(|rank| {
            for version in Version::ALL {
                assert_eq!(rank.load_as(version).name(), name);
            }
            Ok(())
        });
    }
}

#[test]
fn it_names_its_own_tables_though_another_plugins_are_global() {
    Job::of(1).set("NCCL_NET", "OFI").run(|rank| {
        let other = rank.folder.join("libnccl-net.so");
        fs::copy(library_path(), &other).unwrap();
        // SAFETY: it is a copy of this package's own library.
        let _other = unsafe { Library::open(Some(other), RTLD_NOW | RTLD_GLOBAL) }.unwrap();
        for version in Version::ALL {
            assert_eq!(rank.load_as(version).name(), c"OFI");
        }
        Ok(())
    });
}

#[test]
fn the_lines_that_aws_health_checks_search_for_are_there() {
    on_ec2(Setup::P5, "p5.48xlarge").run(|rank| {
        let log = Capture::all_threads();
        let context = rank.init()?;
        let (sender, receiver) = pair(&context, &context)?;
        let first = concat!(
            "NET/OFI Initializing multirail ",
            env!("CARGO_PKG_VERSION"),
            ", a replacement for aws-ofi-nccl"
        );
        assert_eq!(log.lines()[0].text, first);
        for words in [
            "NET/OFI Using Libfabric version ",
            "NET/OFI Running on p5.48xlarge platform",
            "NET/OFI Selected provider is efa, fabric is efa-direct (found 4 nics)",
            "NET/OFI Selected Provider is efa (found 4 nics)",
            "NET/OFI Using transport protocol RDMA",
            "NET/OFI NIC group 0 device #3 0000:52:00.0",
            "NET/OFI Created device with 4 rails",
        ] {
            assert_logged(&log, words);
        }

        let mut buffer = receiver.register(64)?;
        let mut request = poll(|| receiver.irecv(&mut [buffer.slot(.., 0)]))?;
        sender.close()?;
        let words = "NET/OFI Request from NCCL completed with error";
        assert_refused(ResultCode::REMOTE_ERROR, words, || finish(&mut request));
        Ok(())
    });
}

#[test]
fn a_variable_with_no_effect_gets_one_note_and_a_misspelt_one_a_warning() {
    let job = Job::of(1).set("OFI_NCCL_CQ_READ_COUNT", "any");
    let job = job
        .set("OFI_NCCL_PROTCOL", "RDMA")
        .set("MULTIRAIL_SEEDS", 1);
    job.run(|rank| {
        let log = Capture::all_threads();
        let _contexts = (rank.init()?, rank.init()?);
        let lines = log.lines();
        let notes = lines.iter().filter(|it| it.text.contains("CQ_READ_COUNT has no effect"));
        assert_eq!(notes.count(), 1);
        let expected = r#"NET/OFI "OFI_NCCL_PROTCOL" is not a setting, and is ignored: did you mean OFI_NCCL_PROTOCOL?"#;
        assert_eq!(log.warnings(), [expected]);
        Ok(())
    });
}

/// The one warning of an `init` that fails, and what the plugin wrote to standard error.
fn failure(rank: &Rank) -> (String, Vec<String>) {
    let (plugin, path) = (rank.load(), rank.folder.join("stderr"));
    let (file, log) = (File::create(&path).unwrap(), Capture::all_threads());
    // SAFETY: it only redirects this process's standard error, and then puts it back.
    let outcome = unsafe {
        libc::dup2(file.as_raw_fd(), libc::STDERR_FILENO);
        let outcome = plugin.init(1);
        libc::dup2(libc::STDOUT_FILENO, libc::STDERR_FILENO);
        outcome
    };
    assert!(outcome.is_err());
    let [warning] = log.warnings().try_into().unwrap();
    let written = fs::read_to_string(path).unwrap();
    let ours = written
        .lines()
        .filter_map(|it| it.strip_prefix("multirail: "));
    (warning, ours.map(|it| format!("NET/OFI {it}")).collect())
}

#[test]
fn a_failed_init_says_what_was_tried_and_what_nccl_will_do() {
    const SOCKETS: &str = "NCCL will now use sockets";
    const NONE: &str = "No eligible providers were found";
    let no_tcp = || Job::of(1).set("FI_TCP_IFACE", "").set("FI_PROVIDER", "shm");
    // The simulator offers nothing if its settings are wrong, and `tcp` would serve.
    let no_efa = on_ec2(Setup::P5, "p5.48xlarge").set("EFA_SIM_PROFILE", "none");
    let no_writes = on_ec2(Setup::P4D, "p5.48xlarge");
    for (job, phrases) in [
        (
            no_tcp(),
            [
                NONE,
                "efa offered no NIC; shm on shm does not reach other hosts",
                SOCKETS,
            ],
        ),
        (
            no_tcp().set("NCCL_NET", "OFI"),
            [NONE, "asked efa, then", "NCCL will now fail too"],
        ),
        (
            no_efa.set("FI_TCP_IFACE", "lo"),
            [r#"asked "efa""#, "only if FI_PROVIDER names it", SOCKETS],
        ),
        (
            no_writes,
            ["RDMA writes", "efa on rdmap16s27-rdm was tried", SOCKETS],
        ),
        (
            Job::of(1).rails(9),
            ["OFI_NCCL_FORCE_NUM_RAILS", "0 to 4", SOCKETS],
        ),
    ] {
        job.run(|rank| {
            let (warning, written) = failure(rank);
            for words in phrases
                .iter()
                .chain(&["aws-ofi-nccl initialization failed"])
            {
                assert!(warning.contains(words), "{warning} lacks {words}");
            }
            assert_eq!(written, [warning], "NCCL's logger would drop it");
            Ok(())
        });
    }
    no_tcp().set("NCCL_DEBUG", "warn").run(|rank| {
        assert_eq!(failure(rank).1, [""; 0], "it would show twice");
        Ok(())
    });
}

/// Up to 2.27, NCCL looks for a tuner in the net plugin's library, and closes it once too often.
#[test]
fn the_plugin_survives_an_early_dlclose() {
    Job::of(1).version(Version::V10).run(|rank| {
        let context = rank.init()?;
        let path = CString::new(library_path().as_os_str().as_bytes()).unwrap();
        // SAFETY: the library is built never to be unloaded, which is what is tested.
        unsafe {
            let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
            libc::dlclose(library);
            libc::dlclose(library);
        }
        assert_usable(&context)
    });
}
