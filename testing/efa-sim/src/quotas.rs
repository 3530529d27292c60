//! What a NIC runs out of, counted for all the processes of a machine (point 12).
//!
//! Each thing taken is a locked byte in the machine's file, so it comes back when its process ends.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

use rangemap::RangeSet;

use crate::device::limits;
use crate::settings::Settings;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Resource {
    Endpoint,
    CompletionQueue,
    Region,
}

#[derive(Debug)]
pub(crate) struct Quotas {
    /// None if this process is a machine by itself.
    file: Option<File>,
    ours: RangeSet<usize>,
}

impl Resource {
    fn bytes(self, nic: usize) -> Range<usize> {
        const LIMITS: [usize; 3] = [
            limits::ENDPOINTS,
            limits::COMPLETION_QUEUES,
            limits::REGIONS,
        ];
        let start = (nic * LIMITS.len() + self as usize) * limits::REGIONS;
        start..start + LIMITS[self as usize]
    }
}

impl Quotas {
    pub(crate) fn open(settings: &Settings) -> io::Result<Self> {
        let path = (settings.machine).map(|it| settings.folder.join(format!("machine-{it}.locks")));
        Ok(Self {
            file: path.map(File::create).transpose()?,
            ours: RangeSet::new(),
        })
    }

    /// Returns whether one was left.
    pub(crate) fn take(&mut self, nic: usize, resource: Resource) -> bool {
        let bytes = resource.bytes(nic);
        let taken = self.ours.gaps(&bytes).find_map(|gap| self.lock_one(gap));
        (taken.inspect(|&byte| self.ours.insert(byte..byte + 1))).is_some()
    }

    pub(crate) fn give_back(&mut self, nic: usize, resource: Resource) {
        let bytes = resource.bytes(nic);
        let last = self
            .ours
            .overlapping(&bytes)
            .next_back()
            .expect("one was taken");
        let byte = last.end.min(bytes.end) - 1;
        self.ours.remove(byte..byte + 1);
        self.control(libc::F_SETLK, libc::F_UNLCK, byte);
    }

    fn lock_one(&self, mut bytes: Range<usize>) -> Option<usize> {
        while let Some(byte) = bytes.next() {
            if self.control(libc::F_SETLK, libc::F_WRLCK, byte).is_some() {
                return Some(byte);
            }
            // Skips the adjacent bytes that the same process has locked.
            bytes.start = self.control(libc::F_GETLK, libc::F_WRLCK, byte)?;
        }
        None
    }

    /// Returns the end of the lock that was asked for or found, unless the call fails.
    #[allow(unsafe_code)]
    fn control(&self, command: i32, kind: i32, byte: usize) -> Option<usize> {
        let mut lock = libc::flock {
            l_type: kind as _,
            l_whence: libc::SEEK_SET as _,
            l_start: byte as _,
            l_len: 1,
            l_pid: 0,
        };
        // SAFETY: these commands take such a structure.
        let call = |file: &File| unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) };
        let status = self.file.as_ref().map_or(0, call);
        (status == 0).then_some((lock.l_start + lock.l_len) as usize)
    }
}
