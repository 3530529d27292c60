//! The only work that a stream holds: copies that wait for a value, which a store through GDRCopy brings.
#![allow(unsafe_code, non_snake_case)]

use std::ffi::c_uint;
use std::sync::{Mutex, MutexGuard};

use super::cuda::{CUresult, call};
use super::{Memory, Result, check, contexts, memory};

struct Wait {
    stream: usize,
    address: usize,
    least: u64,
    /// The target, source and length of each copy behind it.
    copies: Vec<[usize; 3]>,
}

/// Whoever holds the GPUs' lock too takes that first.
fn waits() -> MutexGuard<'static, Vec<Wait>> {
    static WAITS: Mutex<Vec<Wait>> = Mutex::new(Vec::new());
    WAITS.lock().expect("a stream has panicked")
}

impl Memory {
    fn visible(&mut self, address: usize, len: usize) -> Result<Vec<u8>> {
        let mut all = Vec::new();
        self.copy_out(address, len, |_, bytes| all.extend_from_slice(bytes))?;
        Ok(all)
    }

    fn copy_within(&mut self, [to, from, len]: [usize; 3]) -> Result<()> {
        let bytes = self.visible(from, len)?;
        self.copy_in(to, &bytes)
    }

    /// Makes the copies whose value has come.
    pub(super) fn resume_streams(&mut self) {
        waits().retain(|wait| {
            let word = self.visible(wait.address, size_of::<u64>()).ok();
            let value = word
                .and_then(|it| it.try_into().ok())
                .map(u64::from_ne_bytes);
            let has_come = value >= Some(wait.least);
            if has_come {
                (wait.copies.iter()).for_each(|&copy| _ = self.copy_within(copy));
            }
            !has_come
        });
    }
}

/// It knows only `CU_STREAM_WAIT_VALUE_GEQ`, without a flush.
#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitValue64_v2(
    stream: usize,
    address: usize,
    least: u64,
    flags: c_uint,
) -> CUresult {
    call(|_| {
        contexts::required().and(check(flags == 0))?;
        let mut memory = memory();
        memory.describe(address)?;
        waits().push(Wait {
            stream,
            address,
            least,
            copies: Vec::new(),
        });
        memory.resume_streams();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoDAsync_v2(to: usize, from: usize, len: usize, stream: usize) -> CUresult {
    call(|_| {
        contexts::required()?;
        let mut memory = memory();
        match waits().iter_mut().rfind(|it| it.stream == stream) {
            Some(wait) => wait.copies.push([to, from, len]),
            None => memory.copy_within([to, from, len])?,
        }
        Ok(())
    })
}
