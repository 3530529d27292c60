//! The file that `NCCL_TOPO_FILE` names, and what becomes of it in other processes.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use multirail_nccl_abi::Version;
use multirail_nccl_abi::client::log::Capture;

use crate::fork::in_a_forked_child;
use crate::job::Job;
use crate::platforms::{on_ec2, set_path};
use crate::raw::assert_logged;
use crate::setup::Setup;

const VARIABLE: &str = "NCCL_TOPO_FILE";

/// One that a parent process made, perhaps on another host.
const INHERITED: &str = "/nowhere/multirail-0/nccl-topology-0123456789abcdef.xml";

const WIDE_LINK: &str = r#"link_speed="32.0 GT/s PCIe" link_width="16""#;

fn path() -> PathBuf {
    env::var_os(VARIABLE).unwrap().into()
}

fn contents() -> String {
    fs::read_to_string(path()).unwrap()
}

#[test]
fn it_lists_the_first_nic_of_each_device_that_is_there() {
    for (setup, instance_type, nic, others) in [
        (
            Setup::P5,
            "p5.48xlarge",
            format!(r#""0000:4f:00.0" {WIDE_LINK}"#),
            1,
        ),
        (
            Setup::P5EN,
            "p5en.48xlarge",
            format!(r#""0000:55:00.0" {WIDE_LINK}"#),
            1,
        ),
        (
            Setup::P4D,
            "p4d.24xlarge",
            r#""0000:10:1b.0""#.into(),
            4 + 8,
        ),
    ] {
        on_ec2(setup, instance_type).run(|rank| {
            rank.init()?;
            let xml = contents();
            assert!(xml.contains(&nic), "{xml}");
            // The others are switches, and on p4d GPUs.
            assert_eq!(xml.matches("<pci ").count(), 1 + others, "{xml}");
            Ok(())
        });
    }
}

fn host_hashes() -> Vec<String> {
    let xml = contents();
    let tags = xml.split("<cpu ").skip(1);
    tags.map(|tag| tag.split([' ', '/', '>']).nth(1).unwrap().into())
        .collect()
}

/// The hashes are what NCCL 2.21.5 and 2.26.2 make of that id.
#[test]
fn each_cpu_has_the_host_hash_of_the_nccl_that_calls() {
    for (version, hash) in [
        (Version::V8, "0xbf1e7f3d717c7d0a"),
        (Version::V9, "0xbf1e7f3d717c7d0a"),
        (Version::V10, "0x6917e9d06a2390c0"),
    ] {
        let job = Job::of(1).on(Setup::P5).version(version);
        job.set("NCCL_HOSTID", "ip-10-0-0-7").run(|rank| {
            rank.init()?;
            assert_eq!(host_hashes(), [&*format!(r#"host_hash="{hash}""#); 2]);
            Ok(())
        });
    }
}

#[test]
fn without_nccl_hostid_the_hash_is_of_the_hosts_name_and_boot_id() {
    Job::of(1).on(Setup::P5).version(Version::V10).run(|rank| {
        rank.init()?;
        let own = host_hashes();
        let read = |file| fs::read_to_string(format!("/proc/sys/kernel/{file}")).unwrap();
        let id = (read("hostname") + &read("random/boot_id")).replace('\n', "");
        for (id, is_the_same) in [(&*id, true), ("another", false)] {
            set_path("NCCL_HOSTID", id.as_ref());
            rank.init()?;
            assert_eq!(host_hashes() == own, is_the_same);
        }
        Ok(())
    });
}

#[test]
fn children_can_read_it_with_no_descriptors_and_after_its_maker_has_gone() {
    Job::of(1).on(Setup::P5).run(|rank| {
        in_a_forked_child(|| {
            let _context = rank.init().unwrap();
            let mut shell = Command::new("sh");
            let read = shell.args(["-c", r#"cat "$NCCL_TOPO_FILE""#]);
            assert_eq!(read.output().unwrap().stdout, contents().as_bytes());
            rank.tell("path", path().as_os_str().as_encoded_bytes());
        });
        let left = PathBuf::from(String::from_utf8(rank.hear("path")).unwrap());
        assert!(fs::read_to_string(&left).unwrap().contains(WIDE_LINK));

        // As the child's own child would.
        set_path(VARIABLE, &left);
        rank.init()?;
        assert_eq!(path(), left);
        Ok(())
    });
}

#[test]
fn it_outlasts_the_library_and_comes_back_if_it_is_removed() {
    Job::of(1).on(Setup::P5).run(|rank| {
        rank.init()?.finalize()?;
        let first = (path(), contents());
        let _reloaded = rank.init()?;
        fs::remove_dir_all(first.0.parent().unwrap()).unwrap();
        let _another = rank.init()?;
        assert_eq!((path(), contents()), first);
        Ok(())
    });
}

#[test]
fn a_parents_file_gives_way_to_this_processs_own_or_to_none() {
    let inheriting = |setup| Job::of(1).on(setup).set(VARIABLE, INHERITED);
    let job = inheriting(Setup::P5).set("MULTIRAIL_INTERFACES", "rdmap81s0,rdmap82s0");
    job.run(|rank| {
        let log = Capture::all_threads();
        rank.init()?;
        assert!(
            contents().contains(r#""0000:51:00.0" link_speed="32.0 GT/s PCIe" link_width="8""#)
        );
        assert_eq!(env::vars().filter(|(name, _)| name == VARIABLE).count(), 1);
        assert_eq!(log.warnings(), [""; 0]);
        Ok(())
    });
    for (job, starts) in [
        (inheriting(Setup::P5_SENDRECV), true),
        (inheriting(Setup::P5).rails(1), true),
        (inheriting(Setup::TCP), true),
        (inheriting(Setup::P5).rails(9), false),
    ] {
        job.run(|rank| {
            assert_eq!((rank.init().is_ok(), env::var_os(VARIABLE)), (starts, None));
            Ok(())
        });
    }
}

#[test]
fn the_users_file_stays_with_a_warning_if_it_cannot_be_read() {
    for (file, warnings) in [("/dev/null", 0), ("/nowhere/p4d-24xl-topo.xml", 1)] {
        Job::of(1).on(Setup::P5).set(VARIABLE, file).run(|rank| {
            let log = Capture::all_threads();
            let _contexts = (rank.init()?, rank.init()?);
            assert_eq!((path(), log.warnings().len()), (file.into(), warnings));
            assert_logged(&log, file);
            Ok(())
        });
    }
}

#[test]
fn it_goes_to_shared_memory_if_there_is_no_temporary_folder() {
    let job = Job::of(1).on(Setup::P5).set("TMPDIR", "/nowhere");
    job.run(|rank| {
        rank.init()?;
        assert!(path().starts_with(Path::new("/dev/shm")) && contents().contains(WIDE_LINK));
        Ok(())
    });
}
