//! The entry points of `libcuda.so.1`. They translate, with the numbers of `cuda.h`.
//!
//! Callers keep CUDA's contract: a pointer is null or valid for what its manual says. Where a
//! result goes is therefore an `Option<&mut MaybeUninit<T>>`. GPU addresses are looked up, and
//! never followed.
#![allow(unsafe_code, non_snake_case)]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::mem::MaybeUninit;
use std::os::fd::IntoRawFd;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{ptr, slice};

use super::contexts::{self, CaptureMode};
use super::memory::Description;
use super::{
    DEVICES, Export, Failure, Ordinal, Result, check, is_gpu_address, memory, result_name,
};
use crate::memory::page_bytes;
use crate::settings::{Flaw, GpuSettings};

const DRIVER_VERSION: c_int = 12090;
/// A context's handle is this plus its device's ordinal.
const FIRST_CONTEXT: usize = 0xc0da_0000;
const CAPTURE_MODES: [CaptureMode; 3] = [
    CaptureMode::Global,
    CaptureMode::ThreadLocal,
    CaptureMode::Relaxed,
];
/// This value serves both as a flush's scope and as the device's native write ordering.
const OWNER: c_int = 100;
const ALL_DEVICES: c_int = 200;

/// Set by `cuInit`.
static SETTINGS: OnceLock<GpuSettings> = OnceLock::new();

pub(super) type CUresult = c_uint;
pub(super) type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

fn result(outcome: Result<()>) -> CUresult {
    outcome.map_or_else(|failure| failure as CUresult, |()| 0)
}

/// Makes a call that needs `cuInit`.
pub(super) fn call(body: impl FnOnce(GpuSettings) -> Result<()>) -> CUresult {
    let settings = SETTINGS.get().ok_or(Failure::NotInitialized);
    result(settings.copied().and_then(body))
}

/// Makes a call that needs `cuInit`, and writes its result to `out`.
pub(super) fn answer<T>(out: Out<'_, T>, body: impl FnOnce(GpuSettings) -> Result<T>) -> CUresult {
    call(|settings| {
        out.ok_or(Failure::InvalidValue)?.write(body(settings)?);
        Ok(())
    })
}

pub(super) fn ordinal(device: c_int) -> Result<Ordinal> {
    let ordinal = usize::try_from(device).ok().filter(|&it| it < DEVICES);
    ordinal.ok_or(Failure::InvalidDevice)
}

fn device_of(context: usize) -> Result<Ordinal> {
    let ordinal = (context.checked_sub(FIRST_CONTEXT)).filter(|&it| it < DEVICES);
    ordinal.ok_or(Failure::InvalidContext)
}

fn capture_mode(number: c_uint) -> Result<CaptureMode> {
    (CAPTURE_MODES.get(number as usize).copied()).ok_or(Failure::InvalidValue)
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn cuInit(flags: c_uint) -> CUresult {
    result(check(flags == 0).and_then(|()| {
        let settings = GpuSettings::from_environment().map_err(|why| eprintln!("efa-sim: {why}"));
        _ = SETTINGS.set(settings.map_err(|()| Failure::NoDevice)?);
        Ok(())
    }))
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn cuDriverGetVersion(version: Out<'_, c_int>) -> CUresult {
    result(check(version.map(|it| it.write(DRIVER_VERSION)).is_some()))
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(error: CUresult, out: Out<'_, *const c_char>) -> CUresult {
    let name = result_name(error);
    let given = out.map(|out| out.write(name.map_or(ptr::null(), |name| name.as_ptr())));
    result(check(name.is_some() && given.is_some()))
}

/// An error's name serves as its description.
#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(error: CUresult, out: Out<'_, *const c_char>) -> CUresult {
    cuGetErrorName(error, out)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: Out<'_, c_int>) -> CUresult {
    answer(count, |_| Ok(DEVICES as c_int))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: Out<'_, c_int>, number: c_int) -> CUresult {
    answer(device, |_| ordinal(number).map(|_| number))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(out: Out<'_, c_int>, which: c_uint, device: c_int) -> CUresult {
    const PCI_BUS_ID: c_uint = 33;
    const PCI_DEVICE_ID: c_uint = 34;
    const PCI_DOMAIN_ID: c_uint = 50;
    const RDMA_WITH_MAPPINGS_SUPPORTED: c_uint = 110;
    const RDMA_SUPPORTED: c_uint = 116;
    const FLUSH_WRITES_OPTIONS: c_uint = 117;
    const WRITES_ORDERING: c_uint = 118;
    const DMA_BUF_SUPPORTED: c_uint = 124;
    answer(out, |settings| {
        ordinal(device)?;
        match which {
            // The GPUs are where a p5 has its own.
            PCI_BUS_ID => Ok(0x53 + 0x11 * device),
            PCI_DEVICE_ID | PCI_DOMAIN_ID => Ok(0),
            // The lowest option is the flush from the host.
            RDMA_WITH_MAPPINGS_SUPPORTED | RDMA_SUPPORTED | FLUSH_WRITES_OPTIONS => {
                Ok(settings.access.is_direct().into())
            }
            WRITES_ORDERING if Flaw::GdrcopyOrder.is_on() => Ok(OWNER),
            WRITES_ORDERING => Ok(if settings.hides_writes { 0 } else { OWNER }),
            DMA_BUF_SUPPORTED => Ok(settings.access.by_dmabuf().into()),
            _ => Err(Failure::InvalidValue),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: Out<'_, usize>, device: c_int) -> CUresult {
    answer(context, |_| {
        let device = ordinal(device)?;
        contexts::retain(device);
        Ok(FIRST_CONTEXT + device)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(device: c_int) -> CUresult {
    call(|_| contexts::release(ordinal(device)?))
}

/// Replaces the top of the thread's stack, or with null pops it.
#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: usize) -> CUresult {
    call(|_| {
        let device = (context != 0).then(|| device_of(context)).transpose()?;
        contexts::pop();
        device.into_iter().for_each(contexts::push);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(context: Out<'_, usize>) -> CUresult {
    answer(context, |_| {
        Ok(contexts::current().map_or(0, |device| FIRST_CONTEXT + device))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetDevice(device: Out<'_, c_int>) -> CUresult {
    answer(device, |_| Ok(contexts::required()? as c_int))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPushCurrent_v2(context: usize) -> CUresult {
    call(|_| device_of(context).map(contexts::push))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPopCurrent_v2(context: Out<'_, usize>) -> CUresult {
    call(|_| {
        let device = contexts::pop().ok_or(Failure::InvalidContext)?;
        if let Some(context) = context {
            context.write(FIRST_CONTEXT + device);
        }
        Ok(())
    })
}

/// # Safety
///
/// `out` is null, or has room for the type that the attribute has.
unsafe fn give_attribute(out: *mut c_void, which: c_uint, of: Option<&Description>) -> Result<()> {
    const CONTEXT: c_uint = 1;
    const MEMORY_TYPE: c_uint = 2;
    const BUFFER_ID: c_uint = 7;
    const DEVICE_ORDINAL: c_uint = 9;
    const DEVICE_MEMORY: c_uint = 2;
    check(!out.is_null())?;
    // SAFETY: the caller's promise.
    unsafe {
        match which {
            CONTEXT => *out.cast() = of.map_or(0, |it| FIRST_CONTEXT + it.device),
            MEMORY_TYPE => *out.cast() = of.map_or(0, |_| DEVICE_MEMORY),
            BUFFER_ID => *out.cast() = of.map_or(0, |it| it.buffer_id),
            DEVICE_ORDINAL => *out.cast() = of.map_or(0, |it| it.device as c_int),
            _ => return Err(Failure::InvalidValue),
        }
    }
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuPointerGetAttribute(
    out: *mut c_void,
    which: c_uint,
    address: usize,
) -> CUresult {
    // SAFETY: the caller's contract.
    call(|_| unsafe { give_attribute(out, which, Some(&memory().describe(address)?)) })
}

/// Unlike the call for one attribute, it gives zeroes for memory that is not a GPU's. It also knows
/// the rest of an allocation's pages, since aws-ofi-nccl asks about the start of a page.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuPointerGetAttributes(
    count: c_uint,
    which: *const c_uint,
    outs: *const *mut c_void,
    address: usize,
) -> CUresult {
    call(|_| {
        check(!which.is_null() && !outs.is_null())?;
        let description = memory().describe_page(address);
        // SAFETY: the caller's contract.
        (0..count as usize).try_for_each(|index| unsafe {
            give_attribute(*outs.add(index), *which.add(index), description.as_ref())
        })
    })
}

/// Of memory that is made of several mappings, it gives the one at `address`.
#[unsafe(no_mangle)]
extern "C" fn cuMemGetAddressRange_v2(
    start: Out<'_, usize>,
    len: Out<'_, usize>,
    address: usize,
) -> CUresult {
    call(|_| {
        contexts::required()?;
        let addresses = memory().describe(address)?.addresses;
        start.map(|it| it.write(addresses.start));
        len.map(|it| it.write(addresses.len()));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: Out<'_, usize>, len: usize) -> CUresult {
    answer(address, |_| {
        let device = contexts::required_outside_capture("cuMemAlloc")?;
        check(len > 0)?;
        memory().allocate(device, len)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: usize) -> CUresult {
    call(|_| {
        contexts::required_outside_capture("cuMemFree")?;
        match address {
            0 => Ok(()),
            _ => memory().free(address),
        }
    })
}

/// Makes a synchronous copy, unless it has no bytes.
fn copy(host: *const u8, len: usize, body: impl FnOnce() -> Result<()>) -> CUresult {
    call(|_| {
        contexts::required_outside_capture("cuMemcpy")?;
        match len {
            0 => Ok(()),
            _ => check(!host.is_null() && !is_gpu_address(host.addr())).and_then(|()| body()),
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoD_v2(to: usize, from: *const u8, len: usize) -> CUresult {
    copy(from, len, || {
        // SAFETY: the caller's contract.
        memory().copy_in(to, unsafe { slice::from_raw_parts(from, len) })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoH_v2(to: *mut u8, from: usize, len: usize) -> CUresult {
    copy(to, len, || {
        memory().copy_out(from, len, |offset, bytes| {
            // SAFETY: the caller's contract.
            unsafe { to.add(offset).copy_from(bytes.as_ptr(), bytes.len()) };
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8_v2(to: usize, byte: u8, len: usize) -> CUresult {
    call(|_| {
        contexts::required_outside_capture("cuMemsetD8")?;
        memory().fill(to, byte, len)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetHandleForAddressRange(
    descriptor: Out<'_, c_int>,
    address: usize,
    len: usize,
    kind: c_uint,
    flags: u64,
) -> CUresult {
    const DMA_BUF_FD: c_uint = 1;
    const MAP_BY_PCIE: u64 = 1;
    answer(descriptor, |settings| {
        contexts::required()?;
        check(kind == DMA_BUF_FD && flags & !MAP_BY_PCIE == 0)?;
        // Only some platforms have that mapping, so a client must be able to do without.
        if !settings.access.by_dmabuf() || flags == MAP_BY_PCIE {
            return Err(Failure::NotSupported);
        }
        check(len > 0 && (address | len).is_multiple_of(page_bytes()))?;
        let pin = memory().pin(address, len).ok_or(Failure::InvalidValue)?;
        let file = Export { pin, address, len }.open();
        Ok(file.map_err(|_| Failure::OperatingSystem)?.into_raw_fd())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFlushGPUDirectRDMAWrites(target: c_uint, scope: c_int) -> CUresult {
    const CURRENT_CONTEXT: c_uint = 0;
    call(|settings| {
        let device = contexts::required()?;
        check(target == CURRENT_CONTEXT && [OWNER, ALL_DEVICES].contains(&scope))?;
        if !settings.access.is_direct() {
            return Err(Failure::NotSupported);
        }
        memory().reveal_all(device);
        Ok(())
    })
}

/// Any handle names a stream.
#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(stream: Out<'_, usize>, _flags: c_uint) -> CUresult {
    static NEXT: AtomicUsize = AtomicUsize::new(0x57ea_0000);
    answer(stream, |_| {
        contexts::required().map(|_| NEXT.fetch_add(1, Relaxed))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(_stream: usize) -> CUresult {
    call(|_| contexts::required().map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: usize) -> CUresult {
    cuStreamSynchronize(stream)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoDAsync_v2(
    to: usize,
    from: *const u8,
    len: usize,
    _stream: usize,
) -> CUresult {
    // SAFETY: the caller's contract.
    unsafe { cuMemcpyHtoD_v2(to, from, len) }
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: usize, mode: c_uint) -> CUresult {
    call(|_| {
        contexts::required().and_then(|_| contexts::begin_capture(stream, capture_mode(mode)?))
    })
}

/// The graph is null.
#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: usize, graph: Out<'_, usize>) -> CUresult {
    answer(graph, |_| contexts::end_capture(stream).map(|()| 0))
}

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: Option<&mut c_uint>) -> CUresult {
    call(|_| {
        let mode = mode.ok_or(Failure::InvalidValue)?;
        *mode = contexts::exchange_capture_mode(capture_mode(*mode)?) as c_uint;
        Ok(())
    })
}
