//! The tables. Every function trusts its caller to pass what NCCL would.

#![allow(unsafe_code)]

use std::ffi::{CString, c_int, c_void};
use std::ptr::{self, null_mut};
use std::sync::OnceLock;
use std::{io, slice};

use multirail_nccl_abi::{
    CommConfig, DeviceHandle, LogFlags, LogLevel, Logger, NetV6, NetV11, PluginName, Profiler,
    Properties, PtrKind, ResultCode, VersionedProperties,
};

use crate::Fault;
use crate::transport::{self, Address, Comm, Listener};

type Ptr = *mut c_void;

#[unsafe(export_name = "ncclNetPlugin_v6")]
static V6: NetV6 = NetV6 {
    name: PluginName::new(c"Mock"),
    init: Some(init_v6),
    devices: Some(devices),
    get_properties: Some(get_properties),
    listen: Some(listen_v6),
    connect: Some(connect_v6),
    accept: Some(accept_v6),
    reg_mr: Some(reg_mr),
    reg_mr_dma_buf: None,
    dereg_mr: Some(dereg_mr),
    isend: Some(isend_v6),
    irecv: Some(irecv_v6),
    iflush: None,
    test: Some(test),
    close_send: Some(close::<Comm>),
    close_recv: Some(close::<Comm>),
    close_listen: Some(close::<Listener>),
};

#[unsafe(export_name = "ncclNetPlugin_v11")]
static V11: NetV11 = NetV11 {
    name: V6.name,
    init: Some(init),
    devices: V6.devices,
    get_properties: Some(get_properties),
    listen: Some(listen),
    connect: Some(connect),
    accept: Some(accept),
    reg_mr: Some(reg_mr),
    reg_mr_dma_buf: None,
    dereg_mr: V6.dereg_mr,
    isend: Some(isend),
    irecv: Some(irecv),
    iflush: None,
    test: V6.test,
    close_send: V6.close_send,
    close_recv: V6.close_recv,
    close_listen: V6.close_listen,
    get_device_mr: None,
    irecv_consumed: None,
    make_v_device: None,
    finalize: Some(finalize),
    set_net_attr: None,
};

static LOGGER: OnceLock<Option<Logger>> = OnceLock::new();

fn log(level: LogLevel, text: &str) {
    if let (Some(Some(logger)), Ok(text)) = (LOGGER.get(), CString::new(text)) {
        // SAFETY: the arguments match the format.
        unsafe {
            logger(
                level,
                LogFlags::ALL,
                c"mock".as_ptr(),
                0,
                c"%s".as_ptr(),
                text.as_ptr(),
            )
        };
    }
}

fn report(call: impl FnOnce() -> io::Result<()>) -> ResultCode {
    let Err(error) = call() else {
        return ResultCode::SUCCESS;
    };
    log(LogLevel::WARN, &error.to_string());
    ResultCode::SYSTEM_ERROR
}

fn fault_of(device: c_int) -> io::Result<Fault> {
    Fault::of_device(device).ok_or_else(|| io::Error::other(format!("no device {device}")))
}

fn boxed<T>(value: T) -> Ptr {
    Box::into_raw(Box::new(value)).cast()
}

extern "C" fn init_v6(logger: Option<Logger>) -> ResultCode {
    LOGGER.get_or_init(|| logger);
    log(LogLevel::INFO, "the mock has started");
    ResultCode::SUCCESS
}

extern "C" fn init(
    _: *mut Ptr,
    _: u64,
    _: *mut CommConfig,
    logger: Option<Logger>,
    _: Option<Profiler>,
) -> ResultCode {
    init_v6(logger)
}

extern "C" fn finalize(_: Ptr) -> ResultCode {
    log(LogLevel::INFO, "the mock has stopped");
    ResultCode::SUCCESS
}

unsafe extern "C" fn devices(count: *mut c_int) -> ResultCode {
    // SAFETY: an out-parameter.
    unsafe { count.write(Fault::BY_DEVICE.len() as c_int) };
    ResultCode::SUCCESS
}

unsafe extern "C" fn get_properties<P: VersionedProperties>(
    device: c_int,
    out: *mut P,
) -> ResultCode {
    report(|| {
        let guid = fault_of(device)? as u64;
        let properties = Properties {
            name: c"unix",
            guid,
            reg_is_global: true,
            ..Properties::default()
        };
        // SAFETY: an out-parameter.
        unsafe { out.write(P::from(&properties)) };
        Ok(())
    })
}

unsafe extern "C" fn listen_v6(device: c_int, handle: Ptr, out: *mut Ptr) -> ResultCode {
    report(|| {
        let (listener, address) = Listener::bind(fault_of(device)?)?;
        // SAFETY: both are out-parameters, and a handle has room for an address.
        unsafe {
            handle.cast::<Address>().write_unaligned(address);
            out.write(boxed(listener));
        }
        Ok(())
    })
}

unsafe extern "C" fn listen(_: Ptr, device: c_int, handle: Ptr, out: *mut Ptr) -> ResultCode {
    // SAFETY: the same contract.
    unsafe { listen_v6(device, handle, out) }
}

unsafe extern "C" fn connect_v6(_: c_int, handle: Ptr, out: *mut Ptr) -> ResultCode {
    report(|| {
        // SAFETY: any bytes are an address, and `out` is an out-parameter.
        unsafe {
            out.write(boxed(Comm::connect(
                handle.cast::<Address>().read_unaligned(),
            )?))
        };
        Ok(())
    })
}

unsafe extern "C" fn connect(
    _: Ptr,
    device: c_int,
    handle: Ptr,
    out: *mut Ptr,
    _: *mut *mut DeviceHandle,
) -> ResultCode {
    // SAFETY: the same contract.
    unsafe { connect_v6(device, handle, out) }
}

unsafe extern "C" fn accept_v6(listener: Ptr, out: *mut Ptr) -> ResultCode {
    report(|| {
        // SAFETY: `listen` made the listener, and `out` is an out-parameter.
        unsafe {
            out.write(
                (*listener.cast::<Listener>())
                    .accept()?
                    .map_or(null_mut(), boxed),
            )
        };
        Ok(())
    })
}

unsafe extern "C" fn accept(listener: Ptr, out: *mut Ptr, _: *mut *mut DeviceHandle) -> ResultCode {
    // SAFETY: the same contract.
    unsafe { accept_v6(listener, out) }
}

extern "C" fn reg_mr<Size>(_: Ptr, _: Ptr, _: Size, _: PtrKind, _: *mut Ptr) -> ResultCode {
    ResultCode::SUCCESS
}

extern "C" fn dereg_mr(_: Ptr, _: Ptr) -> ResultCode {
    ResultCode::SUCCESS
}

struct Request {
    comm: *mut Comm,
    /// What is still to send, or has been received so far.
    frame: Vec<u8>,
    /// A send's size, or a receive's room.
    size: usize,
    /// `None` for a send.
    destination: Option<*mut u8>,
}

unsafe extern "C" fn isend_v6(
    comm: Ptr,
    data: Ptr,
    size: c_int,
    tag: c_int,
    mhandle: Ptr,
    out: *mut Ptr,
) -> ResultCode {
    // SAFETY: the same contract.
    unsafe { isend(comm, data, size as usize, tag, mhandle, null_mut(), out) }
}

unsafe extern "C" fn isend(
    comm: Ptr,
    data: Ptr,
    size: usize,
    _: c_int,
    _: Ptr,
    _: Ptr,
    out: *mut Ptr,
) -> ResultCode {
    // SAFETY: `data` holds the message, and `out` is an out-parameter.
    unsafe {
        let frame = transport::frame(slice::from_raw_parts(data.cast(), size));
        out.write(boxed(Request {
            comm: comm.cast(),
            frame,
            size,
            destination: None,
        }));
    }
    ResultCode::SUCCESS
}

unsafe extern "C" fn irecv_v6(
    comm: Ptr,
    count: c_int,
    data: *mut Ptr,
    sizes: *mut c_int,
    tags: *mut c_int,
    mhandles: *mut Ptr,
    out: *mut Ptr,
) -> ResultCode {
    // SAFETY: the same contract, of which only the first size is read.
    unsafe {
        irecv(
            comm,
            count,
            data,
            &mut (*sizes as usize),
            tags,
            mhandles,
            null_mut(),
            out,
        )
    }
}

unsafe extern "C" fn irecv(
    comm: Ptr,
    count: c_int,
    data: *mut Ptr,
    sizes: *mut usize,
    _: *mut c_int,
    _: *mut Ptr,
    _: *mut Ptr,
    out: *mut Ptr,
) -> ResultCode {
    if count != 1 {
        return ResultCode::INVALID_ARGUMENT;
    }
    // SAFETY: each array has one entry, and `out` is an out-parameter.
    unsafe {
        let (size, destination) = (*sizes, Some((*data).cast()));
        out.write(boxed(Request {
            comm: comm.cast(),
            frame: Vec::new(),
            size,
            destination,
        }));
    }
    ResultCode::SUCCESS
}

unsafe extern "C" fn test(raw: Ptr, done: *mut c_int, sizes: *mut c_int) -> ResultCode {
    report(|| {
        // SAFETY: `isend` or `irecv` made the request, and only this thread uses it.
        let request = unsafe { &mut *raw.cast::<Request>() };
        // SAFETY: a connection outlives its requests, and only this thread uses it.
        let comm = unsafe { &mut *request.comm };
        let size = match request.destination {
            None => comm.send(&mut request.frame)?.then_some(request.size),
            Some(destination) => comm
                .receive(&mut request.frame, request.size)?
                .map(|delivery| {
                    // SAFETY: the bytes fit the receive, or the room that the faults ask for.
                    unsafe {
                        ptr::copy(delivery.bytes.as_ptr(), destination, delivery.bytes.len())
                    };
                    delivery.size
                }),
        };
        // SAFETY: both are out-parameters, and a finished request is not used again.
        unsafe {
            done.write(size.is_some().into());
            if let Some(size) = size {
                sizes.write(size as c_int);
                drop(Box::from_raw(raw.cast::<Request>()));
            }
        }
        Ok(())
    })
}

unsafe extern "C" fn close<T>(object: Ptr) -> ResultCode {
    // SAFETY: `boxed` made this `T`, which is not used again.
    drop(unsafe { Box::from_raw(object.cast::<T>()) });
    ResultCode::SUCCESS
}
