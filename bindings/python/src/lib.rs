//! `multirail._native`, over which the Python package is written. It translates [`multirail::transfer`].
//!
//! No lock here is held while the GIL is being taken, and no thread of multirail's ever takes the GIL.

mod agent;
mod batch;
mod error;
mod request;
mod slot;
mod wake;

use std::io::{self, Write};

use pyo3::prelude::*;

/// Python's `logging` would need the GIL, which the upkeep thread must not wait for.
struct Stderr;

impl log::Log for Stderr {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        let _ = io::stderr().write_all(format!("multirail: {}\n", record.args()).as_bytes());
    }

    fn flush(&self) {}
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    if log::set_logger(&Stderr).is_ok() {
        log::set_max_level(log::LevelFilter::Warn);
    }
    module.add_class::<agent::Runtime>()?;
    module.add_class::<agent::Agent>()?;
    module.add_class::<agent::Peer>()?;
    module.add_class::<batch::Region>()?;
    module.add_class::<batch::RemoteRegion>()?;
    module.add_class::<batch::Batch>()?;
    module.add_class::<request::Request>()?;
    module.add_class::<wake::Wakeups>()
}
