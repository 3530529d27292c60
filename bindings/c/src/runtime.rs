//! The runtime, its devices and its warnings.

use std::ffi::{CString, c_char, c_void};
use std::io::{self, Write};
use std::ptr;

use log::{Level, Log, Metadata, Record};
use multirail::config::Config;

use crate::pointers::{Out, cleared, required};
use crate::status::{Status, free, guard};

pub(crate) struct Runtime {
    pub(crate) inner: multirail::Runtime,
    /// The PCI address of each device's GPU.
    gpus: Vec<Option<CString>>,
}

/// Nothing else in a C program would tell its user that a rail has died.
struct Warnings;

impl Log for Warnings {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.level() <= Level::Warn
    }

    fn log(&self, record: &Record<'_>) {
        _ = io::stderr().write_all(format!("multirail: {}\n", record.args()).as_bytes());
    }

    fn flush(&self) {}
}

#[unsafe(no_mangle)]
extern "C" fn multirail_runtime_open(runtime: Out<'_, Option<Box<Runtime>>>) -> Status {
    guard(|| {
        let runtime = cleared(runtime, "runtime")?;
        if log::set_logger(&Warnings).is_ok() {
            log::set_max_level(Level::Warn.to_level_filter());
        }
        let inner = multirail::Runtime::new(Config::from_env()?)?;
        let gpus = (inner.devices().iter())
            .map(|it| CString::new(it.nearest_gpu?.to_string()).ok())
            .collect();
        *runtime = Some(Box::new(Runtime { inner, gpus }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn multirail_runtime_devices(
    runtime: Option<&Runtime>,
    count: Out<'_, usize>,
) -> Status {
    guard(|| {
        let count = cleared(count, "count")?;
        *count = required(runtime, "runtime")?.gpus.len();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn multirail_runtime_device_gpu(
    runtime: Option<&Runtime>,
    device: usize,
    pci_address: Out<'_, *const c_char>,
) -> Status {
    guard(|| {
        let pci_address = cleared(pci_address, "pci_address")?;
        let runtime = required(runtime, "runtime")?;
        runtime.inner.device(device)?;
        *pci_address = (runtime.gpus[device].as_ref()).map_or(ptr::null(), |it| it.as_ptr());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn multirail_runtime_device_near_gpu(
    runtime: Option<&Runtime>,
    ordinal: u32,
    device: Out<'_, usize>,
) -> Status {
    guard(|| {
        let (device, runtime) = (cleared(device, "device")?, required(runtime, "runtime")?);
        *device = runtime.inner.device_near_gpu(ordinal)?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn multirail_runtime_device_near_memory(
    runtime: Option<&Runtime>,
    start: *const c_void,
    device: Out<'_, usize>,
) -> Status {
    guard(|| {
        let (device, runtime) = (cleared(device, "device")?, required(runtime, "runtime")?);
        let start = required(Some(start).filter(|it| !it.is_null()), "start")?;
        *device = runtime.inner.device_near_memory(start.addr())?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn multirail_runtime_free(runtime: Option<Box<Runtime>>) {
    free(runtime);
}
