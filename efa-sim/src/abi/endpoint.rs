//! `fid_ep`: opening, binding, options and names.

use std::ffi::{c_int, c_void};

use libfabric_sys::bindgen as sys;
use zerocopy::IntoBytes;

use super::{absent, close, device, fid, give, id_of, items, messages, publish, rma};
use super::{settings, shared, status};
use crate::device::{Device, ensure, limits};

const MAX_MSG_SIZE: c_int = sys::FI_OPT_MAX_MSG_SIZE as c_int;
const MAX_RMA_SIZE: c_int = sys::FI_OPT_MAX_RMA_SIZE as c_int;
const INJECT_MSG_SIZE: c_int = sys::FI_OPT_INJECT_MSG_SIZE as c_int;
const INJECT_RMA_SIZE: c_int = sys::FI_OPT_INJECT_RMA_SIZE as c_int;
const CUDA_API_PERMITTED: c_int = sys::FI_OPT_CUDA_API_PERMITTED as c_int;
const SHARED_MEMORY_PERMITTED: c_int = sys::FI_OPT_SHARED_MEMORY_PERMITTED as c_int;
const RETRY_FOREVER: usize = 7;

table!(FID: fi_ops { close: close_endpoint, bind: bind, control: control, ops_open: absent::of5 });
table!(ENDPOINT: fi_ops_ep {
    cancel: absent::of2,
    getopt: get_option,
    setopt: set_option,
    tx_ctx: absent::of5,
    rx_ctx: absent::of5,
    rx_size_left: absent::of1,
    tx_size_left: absent::of1,
});
table!(CONNECTIONS: fi_ops_cm {
    setname: absent::of3,
    getname: get_name,
    getpeer: absent::of3,
    connect: absent::of4,
    listen: absent::of1,
    accept: absent::of3,
    reject: absent::of4,
    shutdown: absent::of2,
    join: absent::of5,
});

pub(super) unsafe extern "C" fn open(
    domain: *mut sys::fid_domain,
    info: *mut sys::fi_info,
    out: *mut *mut sys::fid_ep,
    context: *mut c_void,
) -> c_int {
    let endpoint = sys::fid_ep {
        fid: fid(sys::FI_CLASS_EP, context, &FID),
        ops: shared(&ENDPOINT),
        cm: shared(&CONNECTIONS),
        msg: messages::table(),
        rma: rma::table(),
        ..Default::default()
    };
    // SAFETY: invariants 1 and 2.
    status(|| unsafe {
        let unsolicited = settings()?.unsolicited_writes && (*info).mode & sys::FI_RX_CQ_DATA == 0;
        publish(
            out,
            device().open_endpoint(id_of(domain), unsolicited)?,
            endpoint,
        );
        Ok(())
    })
}

unsafe extern "C" fn close_endpoint(endpoint: *mut sys::fid) -> c_int {
    // SAFETY: invariant 2.
    unsafe { close::<sys::fid_ep>(endpoint.cast(), Device::close_endpoint) }
}

unsafe extern "C" fn bind(endpoint: *mut sys::fid, other: *mut sys::fid, flags: u64) -> c_int {
    // SAFETY: invariants 1 and 2. An object's class tells its type.
    status(|| unsafe {
        let endpoint = id_of::<sys::fid_ep>(endpoint.cast());
        match (*other).fclass as u32 {
            sys::FI_CLASS_AV => device().bind_vector(endpoint, id_of::<sys::fid_av>(other.cast())),
            sys::FI_CLASS_CQ => {
                device().bind_queue(endpoint, id_of::<sys::fid_cq>(other.cast()), flags)
            }
            sys::FI_CLASS_EQ => Ok(()),
            _ => Err(sys::FI_EINVAL),
        }
    })
}

unsafe extern "C" fn control(endpoint: *mut sys::fid, command: c_int, _: *mut c_void) -> c_int {
    status(|| {
        ensure(command == sys::FI_ENABLE as c_int, sys::FI_ENOSYS)?;
        // SAFETY: invariant 2.
        device().enable(unsafe { id_of::<sys::fid_ep>(endpoint.cast()) })
    })
}

unsafe extern "C" fn get_name(
    endpoint: *mut sys::fid,
    room: *mut c_void,
    len: *mut usize,
) -> c_int {
    // SAFETY: invariants 1 and 2.
    status(|| unsafe {
        let name = device().name(id_of::<sys::fid_ep>(endpoint.cast()))?;
        give(name.as_bytes(), room, len)
    })
}

unsafe extern "C" fn get_option(
    _endpoint: *mut sys::fid,
    level: c_int,
    option: c_int,
    room: *mut c_void,
    len: *mut usize,
) -> c_int {
    status(|| {
        ensure(level == sys::FI_OPT_ENDPOINT as c_int, sys::FI_ENOPROTOOPT)?;
        let value = match option {
            MAX_MSG_SIZE => limits::MESSAGE_BYTES.as_bytes(),
            MAX_RMA_SIZE => limits::RMA_BYTES.as_bytes(),
            INJECT_MSG_SIZE => limits::INJECT_BYTES.as_bytes(),
            INJECT_RMA_SIZE => 0_usize.as_bytes(),
            sys::FI_OPT_EFA_RNR_RETRY => RETRY_FOREVER.as_bytes(),
            sys::FI_OPT_EFA_EMULATED_READ | sys::FI_OPT_EFA_EMULATED_WRITE => false.as_bytes(),
            _ => return Err(sys::FI_ENOPROTOOPT),
        };
        // SAFETY: invariant 1.
        unsafe { give(value, room, len) }
    })
}

unsafe extern "C" fn set_option(
    endpoint: *mut sys::fid,
    level: c_int,
    option: c_int,
    value: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: invariants 1 and 2.
    let (endpoint, value) = unsafe {
        (
            id_of::<sys::fid_ep>(endpoint.cast()),
            items(value.cast::<u8>(), len),
        )
    };
    let flag = || match value {
        [flag] => Ok(*flag != 0),
        _ => Err(sys::FI_EINVAL),
    };
    status(|| {
        ensure(level == sys::FI_OPT_ENDPOINT as c_int, sys::FI_ENOPROTOOPT)?;
        match option {
            // `efa-direct` uses neither, so it accepts any answer.
            CUDA_API_PERMITTED | SHARED_MEMORY_PERMITTED => flag().map(drop),
            MAX_MSG_SIZE => {
                let bytes = value.try_into().map(usize::from_ne_bytes);
                let fits = bytes.is_ok_and(|bytes| bytes <= limits::MESSAGE_BYTES);
                ensure(fits, sys::FI_EINVAL)
            }
            sys::FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES => {
                device().set_block_order(endpoint, flag()?)
            }
            sys::FI_OPT_EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES => {
                let is_possible = settings()?.profile.grants_block_order;
                ensure(!flag()? || is_possible, sys::FI_EOPNOTSUPP)
            }
            _ => Err(sys::FI_ENOPROTOOPT),
        }
    })
}
