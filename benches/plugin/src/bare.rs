//! The least that libfabric needs to write a list of pages: an `fi_write` and a completion for each, on
//! one NIC. It checks no bounds, and tells the target nothing.
//!
//! Nothing is closed or freed, so each object, context and page stays valid.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr::{null, null_mut};

use anyhow::{Result, ensure};
use libfabric_sys::bindgen as sys;
use memmap2::MmapMut;

use crate::calls::leak;
use crate::pages::{LISTED, POOL, list};

const API_VERSION: u32 = 1 << 16 | 22;
const AGAIN: isize = -(sys::FI_EAGAIN as isize);
const COMPLETIONS_PER_READ: usize = 64;

/// What a write's completion means.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Completion {
    /// On EFA the bytes are then in place. On `tcp` they are only in the sender's socket.
    Default,
    /// The bytes are in place, as they are when a transfer is done.
    Delivered,
}

/// An endpoint that writes the first half of a registration to the second.
pub(crate) struct BareWrites {
    endpoint: *mut sys::fid_ep,
    queue: *mut sys::fid_cq,
    region: *mut sys::fid_mr,
    address: sys::fi_addr_t,
    memory: *mut u8,
    /// How the target names the first byte of `memory`.
    base: u64,
    page_bytes: usize,
    list: [Vec<usize>; 2],
    contexts: Vec<sys::fi_context2>,
}

fn check(call: &str, status: c_int) -> Result<()> {
    ensure!(status >= 0, "{call} gave {status}");
    Ok(())
}

fn open<T>(call: &str, make: impl FnOnce(*mut *mut T) -> c_int) -> Result<*mut T> {
    let mut object = null_mut();
    check(call, make(&raw mut object)).map(|()| object)
}

/// The first NIC that has RDMA writes, with the threading that multirail asks for.
fn find_nic(completion: Completion) -> Result<*mut sys::fi_info> {
    let mr_mode =
        sys::FI_MR_LOCAL | sys::FI_MR_VIRT_ADDR | sys::FI_MR_ALLOCATED | sys::FI_MR_PROV_KEY;
    // SAFETY: the hints are ours, and have their attributes.
    open("fi_getinfo", |out| unsafe {
        let hints = &mut *sys::fi_allocinfo();
        hints.caps = (sys::FI_MSG | sys::FI_RMA).into();
        (*hints.ep_attr).type_ = sys::fi_ep_type_FI_EP_RDM;
        hints.mode = sys::FI_CONTEXT2;
        if completion == Completion::Delivered {
            (*hints.tx_attr).op_flags = sys::FI_DELIVERY_COMPLETE.into();
        }
        (*hints.domain_attr).mr_mode = mr_mode as c_int;
        (*hints.domain_attr).threading = sys::fi_threading_FI_THREAD_COMPLETION;
        sys::fi_getinfo(API_VERSION, null(), null(), 0, hints, out)
    })
}

impl BareWrites {
    pub(crate) fn new(page_bytes: usize, completion: Completion) -> Result<Self> {
        let (info, none, len) = (find_nic(completion)?, null_mut(), 2 * POOL * page_bytes);
        let memory = leak(MmapMut::map_anon(len)?).as_mut_ptr();
        let mut attributes = sys::fi_cq_attr {
            format: sys::fi_cq_format_FI_CQ_FORMAT_DATA,
            ..Default::default()
        };
        let access = (sys::FI_WRITE | sys::FI_REMOTE_WRITE).into();
        let both = (sys::FI_TRANSMIT | sys::FI_RECV).into();
        let (mut name, mut name_len, mut address) = ([0_u8; 64], 64, 0);
        // SAFETY: each call gets objects that earlier ones have opened, and as much room as we say.
        unsafe {
            let fabric = open("fi_fabric", |it| {
                sys::fi_fabric((*info).fabric_attr, it, none)
            })?;
            let domain = open("fi_domain", |it| sys::fi_domain(fabric, info, it, none))?;
            let vector = open("fi_av_open", |it| {
                sys::fi_av_open(domain, &mut sys::fi_av_attr::default(), it, none)
            })?;
            let queue = open("fi_cq_open", |it| {
                sys::fi_cq_open(domain, &raw mut attributes, it, none)
            })?;
            let region = open("fi_mr_reg", |it| {
                sys::fi_mr_reg(domain, memory.cast(), len, access, 0, 0, 0, it, none)
            })?;
            let endpoint = open("fi_endpoint", |it| sys::fi_endpoint(domain, info, it, none))?;
            check("fi_ep_bind", sys::fi_ep_bind(endpoint, queue.cast(), both))?;
            check("fi_ep_bind", sys::fi_ep_bind(endpoint, vector.cast(), 0))?;
            check("fi_enable", sys::fi_enable(endpoint))?;
            let name = name.as_mut_ptr().cast();
            let status = sys::fi_getname(endpoint.cast(), name, &raw mut name_len);
            check("fi_getname", status)?;
            let status = sys::fi_av_insert(vector, name, 1, &raw mut address, 0, none);
            check("fi_av_insert", status)?;
            Ok(Self {
                endpoint,
                queue,
                region,
                address,
                memory,
                base: match (*(*info).domain_attr).mr_mode as u32 & sys::FI_MR_VIRT_ADDR {
                    0 => 0,
                    _ => memory.expose_provenance() as u64,
                },
                page_bytes,
                list: list(),
                contexts: vec![sys::fi_context2::default(); LISTED],
            })
        }
    }

    /// Writes `count` lists, one at a time.
    #[inline(never)]
    pub(crate) fn write(&mut self, count: usize) -> Result<()> {
        let (endpoint, to, len) = (self.endpoint, self.address, self.page_bytes);
        // SAFETY: the region is open.
        let (desc, key) = unsafe { (sys::fi_mr_desc(self.region), sys::fi_mr_key(self.region)) };
        let (queue, mut entries) = (
            self.queue,
            [sys::fi_cq_data_entry::default(); COMPLETIONS_PER_READ],
        );
        let mut read_completions = || {
            // SAFETY: there is as much room as we say.
            match unsafe { sys::fi_cq_read(queue, entries.as_mut_ptr().cast(), entries.len()) } {
                AGAIN => Ok(0),
                read => check("fi_cq_read", read as c_int).map(|()| read as usize),
            }
        };
        let [ours, theirs] = &self.list;
        for _ in 0..count {
            let mut ended = 0;
            for ((here, there), context) in ours.iter().zip(theirs).zip(&mut self.contexts) {
                let source = self.memory.wrapping_add(here * len).cast();
                let target = self.base + ((POOL + there) * len) as u64;
                let context = (&raw mut *context).cast();
                loop {
                    // SAFETY: both pages lie in the region, and the context's last write has ended.
                    match unsafe {
                        sys::fi_write(endpoint, source, len, desc, to, target, key, context)
                    } {
                        AGAIN => ended += read_completions()?,
                        status => break check("fi_write", status as c_int)?,
                    }
                }
            }
            while ended < LISTED {
                ended += read_completions()?;
            }
        }
        Ok(())
    }
}
