//! Calls the tuner in aws-ofi-nccl's library.
//!
//! # Access rules
//!
//! The tuner never sees NCCL's cost table, only a copy. So all that it can do to a collective is to
//! return a [`Choice`], which is checked like any other.
//!
//! # Trusted
//!
//! The library keeps NCCL's contract, except that its model may write the cell at row -1, column -1.
//! Its contexts may move between threads. On Linux, a function that reads only its fixed arguments
//! may be called as a variadic one.
//!
//! # Evidence
//!
//! The plugin's tests in `tuner/aws.rs`, whose mock does what AWS's tuner does wrong.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_void};
use std::ptr::{self, NonNull};
use std::{array, mem};

use multirail_nccl_abi::tuner::{
    ALGORITHMS, Constants, EXCLUDED, NvlDomains, PROTOCOLS, TunerV3, TunerV6,
};
use multirail_nccl_abi::{LogFlags, LogLevel, Logger, ResultCode};

use super::cells::{Cells, Choice};
use super::library::Library;
use super::names::{Algorithm, Protocol};
use super::question::{Question, Shape};

static_assertions::const_assert_eq!(Cells::COUNT, ALGORITHMS * PROTOCOLS);

/// What NCCL gives a tuner from v5, besides the communicator's shape.
#[derive(Debug, Default)]
pub struct Model {
    /// The communicator's hash.
    pub comm_id: u64,
    /// Its NVLink domains.
    pub domains: NvlDomains,
    /// The inputs of NCCL's estimates, which AWS's tuner may edit.
    pub constants: Constants,
}

/// The arguments of `getChunkSize`, in NCCL's numbers. Only AWS's tuner answers it.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "they have NCCL's names")]
pub struct ChunkQuestion {
    pub collective: c_int,
    pub bytes: usize,
    pub algorithm: c_int,
    pub protocol: c_int,
    pub channels: c_int,
}

/// The newest of the library's tables.
#[derive(Clone, Copy, Debug)]
pub(super) enum Functions {
    V3(TunerV3),
    V6(TunerV6),
}

/// The tuner's state for one communicator.
#[derive(Debug)]
pub(super) struct Context {
    functions: Functions,
    raw: NonNull<c_void>,
}

// SAFETY: trusted. NCCL too makes a context on one thread and uses it on others.
unsafe impl Send for Context {}

impl Functions {
    pub(super) fn of(library: &Library) -> Option<Self> {
        (library.v6().map(Self::V6)).or_else(|| library.v3().map(Self::V3))
    }

    /// Returns `None` if the tuner has nothing to say on this host.
    pub(super) fn init(
        self,
        shape: Shape,
        model: &mut Model,
    ) -> Result<Option<Context>, ResultCode> {
        let (ranks, nodes) = (shape.ranks as usize, shape.nodes as usize);
        let (mut raw, logger) = (ptr::null_mut(), Some(silent_logger()));
        let (domains, constants) = (&raw mut model.domains, &raw mut model.constants);
        // SAFETY: each pointer is valid for its purpose during the call.
        let code = unsafe {
            match self {
                Self::V3(table) => (table.init).map(|it| it(ranks, nodes, logger, &raw mut raw)),
                Self::V6(table) => (table.init).map(|it| {
                    it(
                        &raw mut raw,
                        model.comm_id,
                        ranks,
                        nodes,
                        logger,
                        domains,
                        constants,
                    )
                }),
            }
        };
        match code {
            None | Some(ResultCode::SUCCESS) => Ok(NonNull::new(raw).map(|raw| Context {
                functions: self,
                raw,
            })),
            Some(code) => Err(code),
        }
    }
}

impl Context {
    /// The cell that the tuner makes the cheapest, when it is shown the `usable` cells of `costs`.
    pub(super) fn choose(
        &self,
        question: Question,
        costs: &[f32],
        usable: Cells,
    ) -> Option<Choice> {
        // For a collective that it has no model of, AWS's `MODEL` tuner writes at row -1, column -1.
        const MARGIN: usize = PROTOCOLS + 1;
        // AWS's tuner takes any cost but -1 for usable, and marks its choice with 0.
        let shown: [f32; Cells::COUNT] = array::from_fn(|at| match usable.contains_index(at) {
            true => costs[at].max(f32::MIN_POSITIVE),
            false => EXCLUDED,
        });
        let (mut copy, mut channels) = ([0.0; MARGIN + Cells::COUNT], 0);
        copy[MARGIN..].copy_from_slice(&shown);

        let (raw, collective) = (self.raw.as_ptr(), question.collective as c_int);
        let (bytes, pipe_ops) = (question.bytes as usize, question.pipe_ops as c_int);
        let (rows, columns) = (ALGORITHMS as c_int, PROTOCOLS as c_int);
        // SAFETY: the context is open, and the table has that many cells and the margin before them.
        let code = unsafe {
            let (table, channels) = (copy.as_mut_ptr().add(MARGIN), &raw mut channels);
            match &self.functions {
                Functions::V3(it) => it.get_coll_info?(
                    raw, collective, bytes, pipe_ops, table, rows, columns, channels,
                ),
                Functions::V6(it) => {
                    let registered = question.registered.into();
                    it.get_coll_info?(
                        raw, collective, bytes, pipe_ops, table, rows, columns, registered,
                        channels,
                    )
                }
            }
        };
        let edited = &copy[MARGIN..];
        let cheapest = (0..Cells::COUNT)
            .filter(|&at| edited[at] >= 0.0)
            .min_by(|&one, &other| edited[one].total_cmp(&edited[other]))?;
        (code == ResultCode::SUCCESS && edited[cheapest] != shown[cheapest]).then(|| Choice {
            algorithm: Algorithm::ALL[cheapest / PROTOCOLS],
            protocol: Protocol::ALL[cheapest % PROTOCOLS],
            channels: u32::try_from(channels).ok().filter(|&it| it != 0),
        })
    }

    /// The chunk size that the tuner wants in place of NCCL's `proposed` one.
    pub(super) fn chunk_bytes(&self, question: ChunkQuestion, proposed: usize) -> Option<usize> {
        let Functions::V6(table) = &self.functions else {
            return None;
        };
        let mut wanted = proposed;
        // SAFETY: the context is open, and the last argument has room for a size.
        let code = unsafe {
            table.get_chunk_size?(
                self.raw.as_ptr(),
                question.collective,
                question.bytes,
                question.algorithm,
                question.protocol,
                question.channels,
                &raw mut wanted,
            )
        };
        (code == ResultCode::SUCCESS).then_some(wanted)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let finalize = match self.functions {
            Functions::V3(table) => table.finalize,
            Functions::V6(table) => table.finalize,
        };
        // SAFETY: the context is open, and is not used again.
        _ = finalize.map(|finalize| unsafe { finalize(self.raw.as_ptr()) });
    }
}

/// The tuner keeps the first logger that it is given. Under NCCL's it would log every question of
/// our own, and choices that we then overrule.
fn silent_logger() -> Logger {
    type Fixed = extern "C" fn(LogLevel, LogFlags, *const c_char, c_int, *const c_char);
    extern "C" fn ignore(_: LogLevel, _: LogFlags, _: *const c_char, _: c_int, _: *const c_char) {}
    // SAFETY: trusted. Stable Rust cannot define a variadic function.
    unsafe { mem::transmute::<Fixed, Logger>(ignore) }
}
