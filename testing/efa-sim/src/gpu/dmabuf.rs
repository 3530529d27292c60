//! A pretend dmabuf: an anonymous file that says which GPU pages it stands for.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::fs::{MemfdFlags, SeekFrom, memfd_create, seek};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Pin, memory};

const MAGIC: [u8; 8] = *b"efa-sim\0";

#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct Export {
    pub(crate) pin: Pin,
    pub(crate) address: usize,
    pub(crate) len: usize,
}

impl Export {
    pub(super) fn open(self) -> io::Result<OwnedFd> {
        let mut file = File::from(memfd_create("efa-sim-dmabuf", MemfdFlags::CLOEXEC)?);
        file.write_all(&[&MAGIC, self.as_bytes()].concat())?;
        Ok(file.into())
    }

    /// A real dmabuf tells only its size, so its pages are taken to be those at `base`.
    pub(crate) fn behind(descriptor: BorrowedFd<'_>, base: usize) -> Option<Self> {
        if memory().is_real() {
            let len = seek(descriptor, SeekFrom::End(0)).ok()? as usize;
            let (pin, address) = (memory().pin(base, len)?, base);
            return Some(Self { pin, address, len });
        }
        let mut content = [0; MAGIC.len() + size_of::<Self>()];
        let len = rustix::io::pread(descriptor, &mut content, 0).ok()?;
        Self::read_from_bytes(content[..len].strip_prefix(&MAGIC)?).ok()
    }
}
