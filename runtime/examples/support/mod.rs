//! What an inference engine has already, for `kv_cache.rs`: tensors, and a way to start workers.

use std::error::Error;
use std::ffi::c_int;
use std::io::Write;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::{env, ptr};

use libloading::Library;
use memmap2::{MmapMut, MmapRaw};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

pub(crate) type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Calls the CUDA driver, and panics unless the call succeeds. The arguments must be those of `cuda.h`.
macro_rules! cuda {
    ($driver:expr, $name:ident($($argument:expr => $type:ty),*)) => {{
        let function = $driver.get::<unsafe extern "C" fn($($type),*) -> c_int>(stringify!($name).as_bytes());
        assert_eq!(function.unwrap()($($argument),*), 0, stringify!($name));
    }};
}

/// Bytes in host memory or on the first GPU, for the thread that made them. Clones share them.
#[derive(Clone)]
pub(crate) struct Tensor {
    address: usize,
    len: usize,
    memory: Arc<Memory>,
}

enum Memory {
    Host {
        _pages: MmapRaw,
    },
    /// The allocation lasts as long as the process.
    Gpu(&'static Library),
}

impl Tensor {
    pub(crate) fn new(len: usize, is_on_gpu: bool) -> Result<Self> {
        let (address, memory) = if is_on_gpu {
            let (mut device, mut context, mut address) = (0, 0, 0);
            // SAFETY: the driver may be loaded at any time, and the pointers are to locals.
            unsafe {
                let driver = Box::leak(Box::new(Library::new("libcuda.so.1")?));
                cuda!(driver, cuInit(0 => c_int));
                cuda!(driver, cuDeviceGet(&mut device => *mut c_int, 0 => c_int));
                cuda!(driver, cuDevicePrimaryCtxRetain(&mut context => *mut usize, device => c_int));
                cuda!(driver, cuCtxSetCurrent(context => usize));
                cuda!(driver, cuMemAlloc_v2(&mut address => *mut usize, len => usize));
                (address, Memory::Gpu(driver))
            }
        } else {
            let _pages = MmapRaw::from(MmapMut::map_anon(len)?);
            let address = _pages.as_mut_ptr().expose_provenance();
            (address, Memory::Host { _pages })
        };
        let memory = Arc::new(memory);
        Ok(Self {
            address,
            len,
            memory,
        })
    }

    pub(crate) fn address(&self) -> usize {
        self.address
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn write(&self, offset: usize, bytes: &[u8]) {
        self.copy(
            self.at(offset, bytes.len()),
            bytes.as_ptr(),
            bytes.len(),
            true,
        );
    }

    pub(crate) fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.copy(bytes.as_mut_ptr(), self.at(offset, len), len, false);
        bytes
    }

    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset + len <= self.len);
        ptr::with_exposed_provenance_mut(self.address + offset)
    }

    fn copy(&self, to: *mut u8, from: *const u8, len: usize, is_write: bool) {
        // SAFETY: both ranges have been checked, and the example touches no page in a transfer.
        unsafe {
            match *self.memory {
                Memory::Host { .. } => ptr::copy_nonoverlapping(from, to, len),
                Memory::Gpu(driver) if is_write => {
                    cuda!(driver, cuMemcpyHtoD_v2(to => *mut u8, from => *const u8, len => usize));
                    // That copy may return once it is staged, and a NIC does not wait for it.
                    cuda!(driver, cuStreamSynchronize(0 => usize));
                }
                Memory::Gpu(driver) => {
                    cuda!(driver, cuMemcpyDtoH_v2(to => *mut u8, from => *const u8, len => usize));
                }
            }
        }
    }
}

/// This program again, in a process that is killed when this is dropped.
pub(crate) struct Worker(Child);

impl Worker {
    /// The worker reads `input` from its standard input.
    pub(crate) fn start(name: &str, seed: usize, input: &[u8]) -> Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        command.args(env::args().skip(1)).stdin(Stdio::piped());
        command.env("WORKER_NAME", name);
        let mut worker = Self(command.env("WORKER_SEED", seed.to_string()).spawn()?);
        worker.0.stdin.take().ok_or("no pipe")?.write_all(input)?;
        Ok(worker)
    }

    /// This process's name and seed, if it is a worker.
    pub(crate) fn role() -> Option<(String, usize)> {
        let seed = env::var("WORKER_SEED").ok()?.parse().ok()?;
        Some((env::var("WORKER_NAME").ok()?, seed))
    }

    /// Returns once it has stopped.
    pub(crate) fn freeze(&self) -> Result<()> {
        let pid = Pid::from_child(&self.0);
        kill_process(pid, Signal::STOP)?;
        waitpid(Some(pid), WaitOptions::UNTRACED)?;
        Ok(())
    }

    pub(crate) fn kill(self) {}
}

impl Drop for Worker {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}
