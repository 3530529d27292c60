//! A program outside the workspace, which `scripts/check-packages` builds and runs.

use multirail::config::Config;
use multirail_core::idpool::IdPool;

fn main() {
    assert_eq!(IdPool::new(1).take(), Ok(0));
    assert!(Config::parse(|_| None).is_ok());
    assert_eq!(multirail_nccl_abi::Version::V12.number(), 12);
    // A call into libfabric, which shows that it is linked and found at run time.
    let libfabric = multirail_fabric::Version::loaded();
    println!("Another project runs multirail, on libfabric {libfabric}");
}
