//! The cells of NCCL's cost table, which has a row for each algorithm and a column for each protocol.

use multirail_nccl_abi::tuner::EXCLUDED;

use super::names::{Algorithm, Collective, Protocol};
use super::question::Shape;

/// One way to run a collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Choice {
    /// The cell's row.
    pub algorithm: Algorithm,
    /// The cell's column.
    pub protocol: Protocol,
    /// The most channels to use, unless that is left to NCCL.
    pub channels: Option<u32>,
}

/// A set of cells.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cells(u32);

impl Cells {
    /// The number of cells.
    pub const COUNT: usize = Algorithm::ALL.len() * Protocol::ALL.len();
    /// Every cell.
    pub const ALL: Self = Self((1 << Self::COUNT) - 1);
    /// The column of the Simple protocol.
    pub const SIMPLE: Self = Self(0b100_100_100_100_100_100_100);

    /// The cells that NCCL may still choose, given its flat table of costs.
    ///
    /// An excluded cell costs -1, or -1024 after NCCL's penalty on fp8 rings. An old NCCL has fewer rows.
    #[inline]
    pub fn allowed_by(costs: &[f32]) -> Self {
        let cells = costs.iter().take(Self::COUNT).enumerate();
        Self(cells.fold(0, |set, (at, &cost)| set | u32::from(cost >= 0.0) << at))
    }

    /// The cells that NCCL has for a collective, where the GPUs have NVLS and the network no CollNet.
    pub fn of(collective: Collective, shape: Shape) -> Self {
        use Collective::{AllGather, AllReduce, ReduceScatter};
        let exists = |&(algorithm, protocol): &(Algorithm, Protocol)| match (algorithm, collective)
        {
            (Algorithm::Ring, _) | (Algorithm::Tree, AllReduce) => true,
            _ if protocol != Protocol::Simple => false,
            (Algorithm::Nvls, AllReduce | AllGather | ReduceScatter) => shape.nodes == 1,
            (Algorithm::NvlsTree, AllReduce) => shape.nodes > 1,
            (Algorithm::Pat, AllGather | ReduceScatter) => shape.nodes == shape.ranks,
            _ => false,
        };
        Self::ALL.iter().filter(exists).collect()
    }

    /// A table of costs that allows just these cells.
    pub fn to_costs(self) -> [f32; Self::COUNT] {
        std::array::from_fn(|at| {
            if self.contains_index(at) {
                1.0
            } else {
                EXCLUDED
            }
        })
    }

    /// Its cells, in the table's order.
    pub fn iter(self) -> impl Iterator<Item = (Algorithm, Protocol)> {
        let all = (Algorithm::ALL.into_iter()).flat_map(|row| Protocol::ALL.map(|it| (row, it)));
        all.filter(move |&(algorithm, protocol)| self.contains(algorithm, protocol))
    }

    /// Whether it has that cell.
    #[inline]
    pub fn contains(self, algorithm: Algorithm, protocol: Protocol) -> bool {
        self.contains_index(Self::index(algorithm, protocol))
    }

    /// A cell's place in the flat table.
    #[inline]
    pub fn index(algorithm: Algorithm, protocol: Protocol) -> usize {
        algorithm as usize * Protocol::ALL.len() + protocol as usize
    }

    #[inline]
    pub(super) fn contains_index(self, index: usize) -> bool {
        self.0 >> index & 1 == 1
    }

    /// The cells that are in both sets.
    #[inline]
    pub fn and(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    #[inline]
    pub(super) fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// Whether it has no cell.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }
}

impl FromIterator<(Algorithm, Protocol)> for Cells {
    fn from_iter<I: IntoIterator<Item = (Algorithm, Protocol)>>(cells: I) -> Self {
        let bits = (cells.into_iter()).map(|(row, column)| 1 << Self::index(row, column));
        Self(bits.fold(0, |set, bit| set | bit))
    }
}
