//! `fid_ep`: opening, binding, naming and closing.

use std::ffi::{c_int, c_void};
use std::thread;
use std::time::{Duration, Instant};

use libfabric_sys::bindgen as sys;
use zerocopy::IntoBytes;

use super::{
    INSTANT, close, device, fid, give, id_of, info, messages, options, publish, rma, unsupported,
};
use super::{hold_race_open, settings, shared, status, tagged, with_device};
use crate::device::{Device, Options, Result, Sizes, ensure};
use crate::settings::Fabric;

table!(FID: fi_ops { close: close_endpoint, bind: bind, control: control, ops_open: unsupported::of5 });
table!(ENDPOINT: fi_ops_ep {
    cancel: cancel,
    getopt: options::get,
    setopt: options::set,
    tx_ctx: unsupported::of5,
    rx_ctx: unsupported::of5,
    rx_size_left: unsupported::of1,
    tx_size_left: unsupported::of1,
});
table!(CONNECTIONS: fi_ops_cm {
    setname: unsupported::of3,
    getname: get_name,
    getpeer: unsupported::of3,
    connect: unsupported::of4,
    listen: unsupported::of1,
    accept: unsupported::of3,
    reject: unsupported::of4,
    shutdown: unsupported::of2,
    join: unsupported::of5,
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
        tagged: tagged::table(),
        ..Default::default()
    };
    // SAFETY: invariants 1 and 2.
    status(|| unsafe {
        let id = device().open_endpoint(id_of(domain), first_options(&*info)?)?;
        publish(out, id, endpoint);
        Ok(())
    })
}

/// # Safety
///
/// `info` came from `fi_getinfo`, so it has all its attributes.
unsafe fn first_options(info: &sys::fi_info) -> Result<Options> {
    // SAFETY: the caller's promise.
    let (fabric, orders, class, management, bytes_max) = unsafe {
        (
            info::fabric_of(info.fabric_attr),
            (*info.tx_attr).msg_order & (*info.rx_attr).msg_order,
            (*info.tx_attr).tclass,
            (*info.domain_attr).resource_mgmt,
            (*info.ep_attr).max_msg_size,
        )
    };
    let (is_efa, mut sizes) = (fabric == Fabric::Efa, Sizes::of(fabric));
    sizes.message_bytes = sizes.message_bytes.min(bytes_max);
    Ok(Options {
        fabric,
        caps: info.caps,
        mode: info.mode,
        sizes,
        unsolicited_writes: settings()?.unsolicited_writes && info.mode & sys::FI_RX_CQ_DATA == 0,
        write_order: false,
        message_order: false,
        matches_in_order: orders & u64::from(sys::FI_ORDER_SAS) != 0,
        is_low_latency: class == sys::FI_TC_LOW_LATENCY,
        homogeneous_peers: false,
        cuda_api_permitted: true,
        shared_memory_permitted: true,
        not_ready_retries: if is_efa { 3 } else { Options::RETRY_FOREVER },
        manages_resources: is_efa && management != sys::fi_resource_mgmt_FI_RM_DISABLED,
    })
}

unsafe extern "C" fn close_endpoint(endpoint: *mut sys::fid) -> c_int {
    let (endpoint, start) = (endpoint.cast::<sys::fid_ep>(), Instant::now());
    // SAFETY: invariant 2.
    let id = unsafe { id_of(endpoint) };
    while with_device(|device| device.delays_close(id, start, Instant::now())) {
        thread::sleep(Duration::from_micros(100));
    }
    if let Some(instant) = INSTANT.get() {
        instant.detach(id);
    }
    let race = device().begin_close(id);
    // SAFETY: invariant 2.
    let status = unsafe { close(endpoint, Device::close_endpoint) };
    hold_race_open(race);
    status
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
            sys::FI_CLASS_EQ => device().bind_events(endpoint, id_of::<sys::fid_eq>(other.cast())),
            _ => Err(sys::FI_EINVAL),
        }
    })
}

unsafe extern "C" fn control(endpoint: *mut sys::fid, command: c_int, _: *mut c_void) -> c_int {
    status(|| {
        ensure(command == sys::FI_ENABLE as c_int, sys::FI_ENOSYS)?;
        // SAFETY: invariant 2.
        let id = unsafe { id_of::<sys::fid_ep>(endpoint.cast()) };
        let bindings = device().enable(id)?;
        if let Some(instant) = INSTANT.get() {
            instant.attach(id, &bindings);
        }
        Ok(())
    })
}

unsafe extern "C" fn get_name(
    endpoint: *mut sys::fid,
    destination: *mut c_void,
    len: *mut usize,
) -> c_int {
    // SAFETY: invariants 1 and 2.
    status(|| unsafe {
        let name = device().name(id_of::<sys::fid_ep>(endpoint.cast()))?;
        give(name.as_bytes(), destination, len)
    })
}

unsafe extern "C" fn cancel(endpoint: *mut sys::fid, context: *mut c_void) -> isize {
    // SAFETY: invariant 2.
    let id = unsafe { id_of::<sys::fid_ep>(endpoint.cast()) };
    status(|| match INSTANT.get() {
        Some(instant) => instant.cancel(id, context.addr()),
        None => device().cancel(id, context.addr()),
    }) as isize
}
