//! The pairs of algorithm and protocol that NCCL has.

use std::fmt;

use multirail::tuning::{Algorithm, Cells, Collective, Protocol, Shape};

/// A cell of NCCL's cost table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cell {
    pub(super) algorithm: Algorithm,
    pub(super) protocol: Protocol,
}

impl Cell {
    /// Those that NCCL may offer. NVLS needs several GPUs of a node in the communicator.
    pub(super) fn offered(collective: Collective, shape: Shape) -> impl Iterator<Item = Self> {
        let cells = Cells::of(collective, shape).iter();
        cells
            .map(|(algorithm, protocol)| Self {
                algorithm,
                protocol,
            })
            .filter(move |cell| cell.algorithm != Algorithm::NvlsTree || shape.ranks > shape.nodes)
    }
}

impl fmt::Display for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{} {}", self.algorithm, self.protocol))
    }
}
