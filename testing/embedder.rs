//! A program outside the workspace, which `scripts/check-packages` builds and runs.

use std::sync::Mutex;

use multirail::Runtime;
use multirail::config::Config;
use multirail_core::idpool::IdPool;

struct Logged(Mutex<String>);

impl log::Log for Logged {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        *self.0.lock().unwrap() += &record.args().to_string();
    }

    fn flush(&self) {}
}

fn main() {
    assert_eq!(IdPool::new(1).take(), Ok(0));
    assert_eq!(multirail_nccl_abi::Version::V12.number(), 12);

    static WARNINGS: Logged = Logged(Mutex::new(String::new()));
    log::set_logger(&WARNINGS).unwrap();
    log::set_max_level(log::LevelFilter::Warn);
    let mut config = Config::loopback(1);
    config.nvtx = true;
    // This shows that libfabric and hwloc are linked, and found at run time.
    Runtime::new(config).unwrap().open(0).unwrap();
    // No other test is built without the feature.
    assert!(WARNINGS.0.lock().unwrap().contains("`nvtx` feature"));

    let libfabric = multirail_fabric::Version::loaded();
    println!("Another project runs multirail, on libfabric {libfabric}");
}
