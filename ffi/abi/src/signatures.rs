//! The types of the tables' functions. A suffix names the first version with that signature.

use std::ffi::{c_int, c_void};

use crate::types::{CommConfig, DeviceHandle, Logger, NetAttr, Profiler, PtrKind, ResultCode};

/// Starts the plugin. It may be called again after every communicator has ended.
pub type InitV6 = unsafe extern "C" fn(logger: Option<Logger>) -> ResultCode;

/// [`InitV6`] with a profiler.
pub type InitV10 =
    unsafe extern "C" fn(logger: Option<Logger>, profiler: Option<Profiler>) -> ResultCode;

/// Makes the context of one rank of one communicator.
pub type InitV11 = unsafe extern "C" fn(
    context: *mut *mut c_void,
    comm_id: u64,
    config: *mut CommConfig,
    logger: Option<Logger>,
    profiler: Option<Profiler>,
) -> ResultCode;

/// Counts the devices.
pub type Devices = unsafe extern "C" fn(count: *mut c_int) -> ResultCode;

/// Describes a device. `*properties` arrives uninitialised.
pub type GetProperties<P> = unsafe extern "C" fn(device: c_int, properties: *mut P) -> ResultCode;

/// Opens a listener, and writes its address into `handle`.
pub type ListenV6 = unsafe extern "C" fn(
    device: c_int,
    handle: *mut c_void,
    listener: *mut *mut c_void,
) -> ResultCode;

/// [`ListenV6`] in a context.
pub type ListenV11 = unsafe extern "C" fn(
    context: *mut c_void,
    device: c_int,
    handle: *mut c_void,
    listener: *mut *mut c_void,
) -> ResultCode;

/// Polls a connection to a listener. `*comm` is null until it is established.
pub type ConnectV6 =
    unsafe extern "C" fn(device: c_int, handle: *mut c_void, comm: *mut *mut c_void) -> ResultCode;

/// [`ConnectV6`] with device offload.
pub type ConnectV7 = unsafe extern "C" fn(
    device: c_int,
    handle: *mut c_void,
    comm: *mut *mut c_void,
    offload: *mut *mut DeviceHandle,
) -> ResultCode;

/// [`ConnectV7`] with a configuration.
pub type ConnectV10 = unsafe extern "C" fn(
    device: c_int,
    config: *mut CommConfig,
    handle: *mut c_void,
    comm: *mut *mut c_void,
    offload: *mut *mut DeviceHandle,
) -> ResultCode;

/// [`ConnectV7`] in a context.
pub type ConnectV11 = unsafe extern "C" fn(
    context: *mut c_void,
    device: c_int,
    handle: *mut c_void,
    comm: *mut *mut c_void,
    offload: *mut *mut DeviceHandle,
) -> ResultCode;

/// Polls a listener. `*comm` is null until a connection is established.
pub type AcceptV6 =
    unsafe extern "C" fn(listener: *mut c_void, comm: *mut *mut c_void) -> ResultCode;

/// [`AcceptV6`] with device offload.
pub type AcceptV7 = unsafe extern "C" fn(
    listener: *mut c_void,
    comm: *mut *mut c_void,
    offload: *mut *mut DeviceHandle,
) -> ResultCode;

/// Registers memory with either end of a connection.
pub type RegMr<Size> = unsafe extern "C" fn(
    comm: *mut c_void,
    data: *mut c_void,
    size: Size,
    kind: PtrKind,
    mhandle: *mut *mut c_void,
) -> ResultCode;

/// Registers memory by its dmabuf. `fd` is closed once the call returns.
pub type RegMrDmaBuf = unsafe extern "C" fn(
    comm: *mut c_void,
    data: *mut c_void,
    size: usize,
    kind: PtrKind,
    offset: u64,
    fd: c_int,
    mhandle: *mut *mut c_void,
) -> ResultCode;

/// Ends a registration. The memory may be freed once the call returns.
pub type DeregMr = unsafe extern "C" fn(comm: *mut c_void, mhandle: *mut c_void) -> ResultCode;

/// Starts a send. A null `*request` asks to be called again.
pub type IsendV6<Size> = unsafe extern "C" fn(
    comm: *mut c_void,
    data: *mut c_void,
    size: Size,
    tag: c_int,
    mhandle: *mut c_void,
    request: *mut *mut c_void,
) -> ResultCode;

/// [`IsendV6`] with the profiler's handle.
pub type IsendV10 = unsafe extern "C" fn(
    comm: *mut c_void,
    data: *mut c_void,
    size: usize,
    tag: c_int,
    mhandle: *mut c_void,
    phandle: *mut c_void,
    request: *mut *mut c_void,
) -> ResultCode;

/// Starts a receive into `count` buffers. A null `*request` asks to be called again.
pub type IrecvV6<Size> = unsafe extern "C" fn(
    comm: *mut c_void,
    count: c_int,
    data: *mut *mut c_void,
    sizes: *mut Size,
    tags: *mut c_int,
    mhandles: *mut *mut c_void,
    request: *mut *mut c_void,
) -> ResultCode;

/// [`IrecvV6`] with the profiler's handles.
pub type IrecvV10 = unsafe extern "C" fn(
    comm: *mut c_void,
    count: c_int,
    data: *mut *mut c_void,
    sizes: *mut usize,
    tags: *mut c_int,
    mhandles: *mut *mut c_void,
    phandles: *mut *mut c_void,
    request: *mut *mut c_void,
) -> ResultCode;

/// Makes received data visible to the GPU. A null `*request` means that it already is.
pub type Iflush = unsafe extern "C" fn(
    comm: *mut c_void,
    count: c_int,
    data: *mut *mut c_void,
    sizes: *mut c_int,
    mhandles: *mut *mut c_void,
    request: *mut *mut c_void,
) -> ResultCode;

/// Polls a request, which is gone once done. `sizes`, unless null, gets one entry per buffer.
pub type Test =
    unsafe extern "C" fn(request: *mut c_void, done: *mut c_int, sizes: *mut c_int) -> ResultCode;

/// Frees a listener, an end of a connection or a context.
pub type Close = unsafe extern "C" fn(object: *mut c_void) -> ResultCode;

/// Copies a registration for the plugin's code on the GPU.
pub type GetDeviceMr = unsafe extern "C" fn(
    comm: *mut c_void,
    mhandle: *mut c_void,
    device_mhandle: *mut *mut c_void,
) -> ResultCode;

/// Tells the plugin that its code on the GPU has finished with a receive.
pub type IrecvConsumed =
    unsafe extern "C" fn(comm: *mut c_void, count: c_int, request: *mut c_void) -> ResultCode;

/// Fuses devices into a new one, and gives its number.
pub type MakeVDevice<Members> =
    unsafe extern "C" fn(device: *mut c_int, members: *mut Members) -> ResultCode;

/// Hints at coming traffic. NCCL ignores the result.
pub type SetNetAttr = unsafe extern "C" fn(context: *mut c_void, attr: *mut NetAttr) -> ResultCode;
