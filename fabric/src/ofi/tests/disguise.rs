//! Makes `tcp` demand what other providers do, and fail on cue, by replacing its operation tables.
//!
//! The bytes still move through the real provider. A broken rule panics inside an `extern "C"`
//! function, which ends the test run. All state is per thread, and so per test.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::ffi::c_void;
use std::slice;

use libfabric_sys::bindgen as sys;

use crate::harness::loopback;
use crate::provider::Profile;
use crate::{Domain, Nic, Query, ofi};

/// What the disguised provider has seen, and what it is to do next.
#[derive(Default)]
pub(super) struct Provider {
    /// The calls that concern the lifetimes of regions and endpoints.
    pub(super) calls: Vec<&'static str>,
    /// The flags and attributes of each registration, with its dmabuf.
    pub(super) registered: Vec<(u64, sys::fi_mr_attr, Option<sys::fi_mr_dmabuf>)>,
    /// Receives on the RMA target, each with that endpoint.
    pub(super) target_receives: VecDeque<(*mut sys::fid_ep, *mut c_void)>,
    /// Error entries to report. `None` announces one, and then says to try again.
    pub(super) errors: VecDeque<Option<(*mut c_void, u32)>>,
    /// A read has stopped at the first of `errors`, and the queue is locked until it is taken.
    pub(super) queue_locked: bool,
    /// The context of a completion to make up.
    pub(super) phantom: Option<*mut c_void>,
    /// The flags of every error entry.
    pub(super) error_flags: u32,
    /// An error event, with the number of its queue in order of opening.
    pub(super) event_error: Option<(usize, u32)>,
    event_queues: Vec<*mut sys::fid_eq>,
    pub(super) next_post_error: Option<u32>,
    pub(super) opens_no_endpoint: bool,
    immediates_consume_receives: bool,
    binds_regions: bool,
    /// Those that are open, oldest first. The first is the message endpoint.
    endpoints: Vec<*mut sys::fid_ep>,
    hidden_keys: HashMap<*mut sys::fid, u64>,
    real: Real,
}

#[derive(Clone, Copy, Default)]
struct Real {
    domain: sys::fi_ops_domain,
    fabric: sys::fi_ops_fabric,
    mr: sys::fi_ops_mr,
    region: sys::fi_ops,
    endpoint: sys::fi_ops,
    msg: sys::fi_ops_msg,
    cq: sys::fi_ops_cq,
}

thread_local! {
    static PROVIDER: RefCell<Provider> = RefCell::default();
}

pub(super) fn provider<T>(with: impl FnOnce(&mut Provider) -> T) -> T {
    PROVIDER.with_borrow_mut(with)
}

fn real() -> Real {
    provider(|provider| provider.real)
}

/// Points `table` at an edited copy, and returns the original.
unsafe fn replace<T: Copy>(table: &mut *mut T, edit: impl FnOnce(&mut T)) -> T {
    // SAFETY: the caller passes a table of an open object.
    let original = unsafe { **table };
    let copy = Box::leak(Box::new(original));
    edit(copy);
    *table = copy;
    original
}

/// Opens `tcp` on loopback, claiming these extra bits.
pub(super) fn open(caps: u64, mode: u64, mr_mode: u32, queue_depth: usize) -> Domain {
    open_with_profile(caps, mode, mr_mode, queue_depth, |_| {})
}

/// As [`open`], but taken for a provider whose profile differs by `edit`.
pub(super) fn open_with_profile(
    caps: u64,
    mode: u64,
    mr_mode: u32,
    queue_depth: usize,
    edit: impl FnOnce(&mut Profile),
) -> Domain {
    open_over(&loopback(), (caps, mode, mr_mode), queue_depth, edit)
}

/// As [`open_with_profile`], for the protocol that `tcp` was found for.
pub(super) fn open_over(
    tcp: &Nic,
    (caps, mode, mr_mode): (u64, u64, u32),
    queue_depth: usize,
    edit: impl FnOnce(&mut Profile),
) -> Domain {
    let (raw, info) = (
        ofi::Domain::open(&tcp.info, tcp.profile.threading).unwrap(),
        tcp.info.try_clone().unwrap(),
    );
    // SAFETY: nothing else uses the copy of the info, nor the new domain and its fabric.
    provider(|provider| unsafe {
        (*info.as_ptr()).caps |= caps;
        (*info.as_ptr()).mode |= mode;
        (*(*info.as_ptr()).domain_attr).mr_mode |= mr_mode as i32;
        provider.immediates_consume_receives = mode & sys::FI_RX_CQ_DATA != 0;
        provider.binds_regions = mr_mode & sys::FI_MR_ENDPOINT != 0;

        let (domain, fabric) = (&mut *raw.fid.as_ptr(), &mut *raw.fabric.as_ptr());
        provider.real.fabric = replace(&mut fabric.ops, |ops| ops.eq_open = Some(open_events));
        provider.real.mr = replace(&mut domain.mr, |ops| ops.regattr = Some(register));
        provider.real.domain = replace(&mut domain.ops, |ops| {
            ops.endpoint = Some(open_endpoint);
            ops.cq_open = Some(open_completions);
        });
    });
    let query = Query {
        protocol: tcp.description().protocol,
        gpu_memory: true,
        ..Query::default()
    };
    let mut nic = Nic::new(info, &query);
    edit(&mut nic.profile);
    Domain::over(raw, &nic, queue_depth).unwrap()
}

unsafe extern "C" fn register(
    domain: *mut sys::fid,
    attributes: *const sys::fi_mr_attr,
    flags: u64,
    out: *mut *mut sys::fid_mr,
) -> i32 {
    // SAFETY: libfabric's contract for this call. The flag tells which member of the union is set.
    unsafe {
        let dmabuf =
            (flags & sys::FI_MR_DMABUF != 0).then(|| *(*attributes).__bindgen_anon_1.dmabuf);
        provider(|provider| provider.registered.push((flags, *attributes, dmabuf)));
        if (*attributes).iface != sys::fi_hmem_iface_FI_HMEM_SYSTEM {
            return -libc::ENOSYS;
        }
        assert_eq!(
            real().mr.regattr.unwrap()(domain, attributes, flags, out),
            0
        );
        provider(|provider| {
            let region = &mut **out;
            if provider.binds_regions {
                provider
                    .hidden_keys
                    .insert((*out).cast(), std::mem::replace(&mut region.key, u64::MAX));
            }
            provider.real.region = replace(&mut region.fid.ops, |ops| {
                ops.bind = Some(bind_region);
                ops.control = Some(enable_region);
                ops.close = Some(close_region);
            });
        });
    }
    0
}

unsafe extern "C" fn bind_region(_: *mut sys::fid, to: *mut sys::fid, _: u64) -> i32 {
    provider(|provider| {
        assert_eq!(provider.endpoints.first(), Some(&to.cast()));
        provider.calls.push("bind region");
    });
    0
}

unsafe extern "C" fn enable_region(region: *mut sys::fid, command: i32, _: *mut c_void) -> i32 {
    assert_eq!(command, sys::FI_ENABLE as i32);
    provider(|provider| {
        provider.calls.push("enable region");
        // SAFETY: this is in the table of a region.
        unsafe { (*region.cast::<sys::fid_mr>()).key = provider.hidden_keys[&region] };
    });
    0
}

unsafe extern "C" fn close_region(region: *mut sys::fid) -> i32 {
    provider(|provider| provider.calls.push("close region"));
    // SAFETY: libfabric's contract for this call.
    unsafe { real().region.close.unwrap()(region) }
}

unsafe extern "C" fn open_endpoint(
    domain: *mut sys::fid_domain,
    info: *mut sys::fi_info,
    out: *mut *mut sys::fid_ep,
    context: *mut c_void,
) -> i32 {
    if provider(|provider| provider.opens_no_endpoint) {
        return -libc::ENODEV;
    }
    // SAFETY: libfabric's contract for this call.
    unsafe {
        assert_eq!(
            real().domain.endpoint.unwrap()(domain, info, out, context),
            0
        );
        provider(|provider| {
            let endpoint = &mut **out;
            assert!(!provider.queue_locked, "opening would spin for ever");
            provider.calls.push("open endpoint");
            provider.endpoints.push(*out);
            provider.real.endpoint = replace(&mut endpoint.fid.ops, |ops| {
                ops.close = Some(close_endpoint)
            });
            provider.real.msg = replace(&mut endpoint.msg, |ops| ops.recv = Some(receive));
        });
    }
    0
}

/// Flushes the endpoint's receives to the queue, as verbs devices do.
unsafe extern "C" fn close_endpoint(closing: *mut sys::fid) -> i32 {
    provider(|provider| {
        assert!(!provider.queue_locked, "closing would spin for ever");
        // A message endpoint closes last, unless the kernel gave it a retired port and it was turned down.
        if matches!(provider.endpoints[..], [first, _, ..] if first == closing.cast()) {
            provider.calls.pop();
        } else {
            provider.calls.push("close endpoint");
        }
        provider.endpoints.retain(|&open| open != closing.cast());
        provider.target_receives.retain(|&(endpoint, context)| {
            let stays = endpoint != closing.cast();
            provider
                .errors
                .extend((!stays).then_some(Some((context, sys::FI_ECANCELED))));
            stays
        });
    });
    // SAFETY: libfabric's contract for this call.
    unsafe { real().endpoint.close.unwrap()(closing) }
}

unsafe extern "C" fn receive(
    endpoint: *mut sys::fid_ep,
    buffer: *mut c_void,
    len: usize,
    descriptor: *mut c_void,
    from: sys::fi_addr_t,
    context: *mut c_void,
) -> isize {
    let status = provider(|provider| {
        if let Some(code) = provider.next_post_error.take() {
            return Some(-(code as isize));
        }
        if provider.endpoints.first() == Some(&endpoint) {
            return None;
        }
        let posted = provider.target_receives.iter().map(|receive| receive.1);
        let unread = provider.errors.iter().flatten().map(|error| error.0);
        assert!(
            posted.chain(unread).all(|used| used != context),
            "a context is used twice"
        );
        provider.target_receives.push_back((endpoint, context));
        Some(0)
    });
    // SAFETY: libfabric's contract for this call.
    status.unwrap_or_else(|| unsafe {
        real().msg.recv.unwrap()(endpoint, buffer, len, descriptor, from, context)
    })
}

unsafe extern "C" fn open_completions(
    domain: *mut sys::fid_domain,
    attributes: *mut sys::fi_cq_attr,
    out: *mut *mut sys::fid_cq,
    context: *mut c_void,
) -> i32 {
    // SAFETY: libfabric's contract for this call.
    unsafe {
        assert_eq!(
            real().domain.cq_open.unwrap()(domain, attributes, out, context),
            0
        );
        let original = replace(&mut (**out).ops, |ops| {
            ops.read = Some(read_completions);
            ops.readerr = Some(read_completion_error);
        });
        provider(|provider| provider.real.cq = original);
    }
    0
}

unsafe extern "C" fn read_completions(
    queue: *mut sys::fid_cq,
    room: *mut c_void,
    count: usize,
) -> isize {
    let entries = room.cast::<sys::fi_cq_data_entry>();
    // SAFETY: libfabric's contract for this call.
    provider(|provider| unsafe {
        if count > 0 && !provider.errors.is_empty() {
            return -(sys::FI_EAVAIL as isize);
        }
        if let Some(op_context) = provider.phantom.take_if(|_| count > 0) {
            entries.write(sys::fi_cq_data_entry {
                op_context,
                ..Default::default()
            });
            return 1;
        }
        let status = provider.real.cq.read.unwrap()(queue, room, count);
        for entry in slice::from_raw_parts_mut(entries, status.max(0) as usize) {
            if provider.immediates_consume_receives
                && entry.flags & u64::from(sys::FI_REMOTE_WRITE) != 0
            {
                entry.op_context = provider.target_receives.pop_front().expect("no receive").1;
            }
        }
        status
    })
}

unsafe extern "C" fn read_completion_error(
    queue: *mut sys::fid_cq,
    entry: *mut sys::fi_cq_err_entry,
    flags: u64,
) -> isize {
    // SAFETY: libfabric's contract for this call.
    let entry = unsafe { &mut *entry };
    assert_eq!(entry.err_data_size, 0);
    provider(|provider| provider.queue_locked = false);
    match provider(|provider| provider.errors.pop_front()) {
        Some(Some((context, code))) => {
            (entry.op_context, entry.err, entry.prov_errno) = (context, code as i32, 15);
            entry.flags = provider(|provider| provider.error_flags).into();
            entry.err_data_size = 1024;
            1
        }
        Some(None) => -(sys::FI_EAGAIN as isize),
        // SAFETY: as above.
        None => unsafe { real().cq.readerr.unwrap()(queue, entry, flags) },
    }
}

unsafe extern "C" fn open_events(
    fabric: *mut sys::fid_fabric,
    attributes: *mut sys::fi_eq_attr,
    out: *mut *mut sys::fid_eq,
    context: *mut c_void,
) -> i32 {
    // SAFETY: libfabric's contract for this call.
    unsafe {
        assert_eq!(
            real().fabric.eq_open.unwrap()(fabric, attributes, out, context),
            0
        );
        provider(|provider| provider.event_queues.push(*out));
        replace(&mut (**out).ops, |ops| {
            ops.read = Some(read_event);
            ops.readerr = Some(read_event_error);
        });
    }
    0
}

unsafe extern "C" fn read_event(
    queue: *mut sys::fid_eq,
    _: *mut u32,
    _: *mut c_void,
    _: usize,
    _: u64,
) -> isize {
    provider(|provider| match provider.event_error {
        Some((number, _)) if provider.event_queues[number] == queue => -(sys::FI_EAVAIL as isize),
        _ => -(sys::FI_EAGAIN as isize),
    })
}

unsafe extern "C" fn read_event_error(
    _: *mut sys::fid_eq,
    entry: *mut sys::fi_eq_err_entry,
    _: u64,
) -> isize {
    // SAFETY: libfabric's contract for this call.
    unsafe { (*entry).err = provider(|provider| provider.event_error.take()).unwrap().1 as i32 };
    size_of::<sys::fi_eq_err_entry>() as isize
}
