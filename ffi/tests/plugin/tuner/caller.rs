//! NCCL's side of the tuner's tables, and its two ways to choose from the costs.

use std::ffi::c_int;
use std::ptr::null_mut;

use libloading::Library;
use multirail::tuning::{Algorithm, Cells, Collective, Protocol, Question};
use multirail_nccl_abi::ResultCode;
use multirail_nccl_abi::client::log::logger;
use multirail_nccl_abi::tuner::{
    Constants, NvlDomains, TunerV2, TunerV3, TunerV4, TunerV5, TunerV6,
};

use crate::rank::library_path;
use crate::raw::Ptr;

pub(super) type Cell = (Algorithm, Protocol);
pub(super) type Costs = [f32; Cells::COUNT];

pub(super) const TREE_LL: Cell = (Algorithm::Tree, Protocol::Ll);
pub(super) const TREE_SIMPLE: Cell = (Algorithm::Tree, Protocol::Simple);
pub(super) const RING_LL: Cell = (Algorithm::Ring, Protocol::Ll);
pub(super) const RING_LL128: Cell = (Algorithm::Ring, Protocol::Ll128);
pub(super) const RING_SIMPLE: Cell = (Algorithm::Ring, Protocol::Simple);

/// For a small all-reduce. By itself NCCL takes [`TREE_LL`], or without LL [`RING_SIMPLE`].
pub(super) fn small_costs() -> Costs {
    let mut costs = [-1.0; _];
    costs[..6].copy_from_slice(&[10.0, 20.0, 60.0, 30.0, 40.0, 50.0]);
    costs
}

pub(super) fn with_cost(mut costs: Costs, cell: Cell, cost: f32) -> Costs {
    costs[Cells::index(cell.0, cell.1)] = cost;
    costs
}

pub(super) fn all_reduce(bytes: u64) -> Question {
    Question::new(Collective::AllReduce, bytes)
}

/// The library's table of that version.
pub(super) fn table<T: Copy>(version: u8) -> T {
    // SAFETY: it is this package's own library, which is never unloaded. `T` is that table's type.
    unsafe {
        let library = Library::new(library_path()).unwrap();
        let symbol = format!("ncclTunerPlugin_v{version}");
        **library.get::<*const T>(symbol.as_bytes()).unwrap()
    }
}

/// A communicator's tuner.
#[derive(Debug)]
pub(super) struct Tuner {
    version: u8,
    pub(super) context: Ptr,
    pub(super) constants: Constants,
}

impl Tuner {
    /// Through the newest table, with 8 ranks on each node.
    pub(super) fn on(nodes: usize) -> Self {
        Self::init(6, nodes).unwrap()
    }

    /// For a communicator that has had its first collective.
    pub(super) fn init(version: u8, nodes: usize) -> Result<Self, ResultCode> {
        let tuner = Self::unused(version, nodes)?;
        if version > 2 {
            tuner.edit(all_reduce(8), &mut small_costs());
        }
        Ok(tuner)
    }

    /// For a communicator that has had no collective yet.
    pub(super) fn unused(version: u8, nodes: usize) -> Result<Self, ResultCode> {
        let mut tuner = Self {
            version,
            context: null_mut(),
            constants: Constants::default(),
        };
        let mut domains = NvlDomains {
            count: nodes as c_int,
            min_ranks: 8,
            max_ranks: 8,
        };
        let (ranks, logger) = (8 * nodes, Some(logger()));
        let (context, constants) = (&raw mut tuner.context, &raw mut tuner.constants);
        // SAFETY: each version has one of these two `init`s, and the pointers are valid.
        let code = unsafe {
            match version {
                ..5 => table::<TunerV4>(version).init.unwrap()(ranks, nodes, logger, context),
                _ => table::<TunerV5>(version).init.unwrap()(
                    context,
                    7,
                    ranks,
                    nodes,
                    logger,
                    &raw mut domains,
                    constants,
                ),
            }
        };
        // As in NCCL, a failure is finalized too.
        (code == ResultCode::SUCCESS).then_some(tuner).ok_or(code)
    }

    /// Lets the tuner edit `costs`, and returns the channels that it asks for.
    pub(super) fn edit(&self, question: Question, costs: &mut [f32]) -> c_int {
        let (collective, bytes) = (question.collective as c_int, question.bytes as usize);
        let (pipe_ops, registered) = (question.pipe_ops as c_int, question.registered.into());
        let (rows, costs, mut channels) = (costs.len() as c_int / 3, costs.as_mut_ptr(), 0);
        // SAFETY: the context is open, and the pointers are valid.
        let code = unsafe {
            match self.version {
                3 => table::<TunerV3>(3).get_coll_info.unwrap()(
                    self.context,
                    collective,
                    bytes,
                    pipe_ops,
                    costs,
                    rows,
                    3,
                    &raw mut channels,
                ),
                version => table::<TunerV4>(version).get_coll_info.unwrap()(
                    self.context,
                    collective,
                    bytes,
                    pipe_ops,
                    costs,
                    rows,
                    3,
                    registered,
                    &raw mut channels,
                ),
            }
        };
        assert_eq!(code, ResultCode::SUCCESS);
        channels
    }

    /// What NCCL would run, which must be the same under both meanings of a negative cost.
    #[track_caller]
    pub(super) fn choose(&self, question: Question, before: Costs) -> (Cell, c_int) {
        let mut after = before;
        let channels = self.edit(question, &mut after);
        let cheapest = |counts: &dyn Fn(usize) -> bool| {
            let cells = Cells::ALL.iter().enumerate();
            let cells = cells.filter(|&(at, _)| counts(at) && after[at] < f32::MAX);
            cells
                .min_by(|one, other| after[one.0].total_cmp(&after[other.0]))
                .unwrap()
                .1
        };
        // Up to 2.30 NCCL skips what is negative afterwards. From 2.31 it skips only what it excluded itself.
        let (old, new) = (
            cheapest(&|at| after[at] >= 0.0),
            cheapest(&|at| before[at] >= 0.0),
        );
        assert_eq!(old, new, "{after:?}");
        for (before, after) in before.into_iter().zip(after) {
            assert!(if before < 0.0 {
                after == before
            } else {
                after >= 0.0
            });
        }
        (old, channels)
    }

    /// Through v2, where the tuner may name no cell.
    pub(super) fn name(&self, question: Question, has_nvls: bool) -> Option<(Cell, c_int)> {
        let (collective, bytes) = (question.collective as c_int, question.bytes as usize);
        let (mut algorithm, mut protocol, mut channels) = (-1, -1, 0);
        // SAFETY: the context is open, and the pointers are valid.
        let code = unsafe {
            table::<TunerV2>(2).get_coll_info.unwrap()(
                self.context,
                collective,
                bytes,
                0,
                has_nvls.into(),
                1,
                &raw mut algorithm,
                &raw mut protocol,
                &raw mut channels,
            )
        };
        assert_eq!(code, ResultCode::SUCCESS);
        Some((
            (
                Algorithm::from_number(algorithm)?,
                Protocol::from_number(protocol)?,
            ),
            channels,
        ))
    }

    /// The chunk size for an all-reduce of 4096 bytes on 2 channels, where NCCL proposes 512.
    pub(super) fn chunk_bytes(&self, (algorithm, protocol): Cell) -> usize {
        let (collective, mut bytes) = (Collective::AllReduce as c_int, 512);
        // SAFETY: the context is open, and the pointer is valid.
        let code = unsafe {
            table::<TunerV6>(6).get_chunk_size.unwrap()(
                self.context,
                collective,
                4096,
                algorithm as c_int,
                protocol as c_int,
                2,
                &raw mut bytes,
            )
        };
        assert_eq!(code, ResultCode::SUCCESS);
        bytes
    }
}

impl Drop for Tuner {
    fn drop(&mut self) {
        // SAFETY: every version has `finalize` in the same place, and the context is not used again.
        let code = unsafe { table::<TunerV4>(self.version).finalize.unwrap()(self.context) };
        assert_eq!(code, ResultCode::SUCCESS);
    }
}
