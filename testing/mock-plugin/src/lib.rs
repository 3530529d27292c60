//! An NCCL net plugin over Unix sockets, for testing programs that drive plugins.
//!
//! It exports ABI v6 and v11. Each of its devices has one [`Fault`].

mod exports;
mod transport;

use std::env;
use std::ffi::c_int;
use std::path::PathBuf;

/// The warning of [`Fault::Fail`]. Printed raw, it would clear the screen.
pub const WARNING: &str = "the cable is cut\x1b[2J";

/// What a device does to the third message with any bytes that a connection receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Delivers it.
    None,
    /// Flips a bit of its last byte.
    Corrupt,
    /// Delivers the bytes of the message before it.
    Stale,
    /// Writes one byte past its end, for which the buffer must have room.
    Overrun,
    /// Reports one byte fewer than it has.
    Miscount,
    /// Never reports it done.
    Stall,
    /// Never returns from `test`.
    Block,
    /// Logs [`WARNING`] and returns an error.
    Fail,
    /// Ends the process with status 42.
    Die,
}

impl Fault {
    const BY_DEVICE: [Self; 9] = [
        Self::None,
        Self::Corrupt,
        Self::Stale,
        Self::Overrun,
        Self::Miscount,
        Self::Stall,
        Self::Block,
        Self::Fail,
        Self::Die,
    ];

    /// The device that has this fault.
    pub fn device(self) -> c_int {
        self as c_int
    }

    fn of_device(device: c_int) -> Option<Self> {
        Self::BY_DEVICE
            .into_iter()
            .find(|fault| fault.device() == device)
    }
}

/// The plugin's file, for a test that has this crate as a dev-dependency.
pub fn library_path() -> PathBuf {
    let test = env::current_exe().expect("a test knows its own path");
    test.with_file_name("libmultirail_mock_plugin.so")
}
