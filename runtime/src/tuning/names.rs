//! NCCL's collectives, algorithms and protocols, by its numbers and by the names in its tables.

use std::fmt;
use std::str::FromStr;

/// A word that names none of its kind.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected one of {}", .0.join(", "))]
pub struct UnknownName(&'static [&'static str]);

/// Drops case and punctuation, so that `all_reduce`, `AllReduce` and `allreduce` are one name.
pub(super) fn letters(name: &str) -> String {
    name.to_lowercase().replace(['_', '-', ' '], "")
}

/// Defines an enum whose variants are listed in the order of NCCL's numbers.
macro_rules! names {
    ($(#[$doc:meta])* $type:ident { $($variant:ident = $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum $type {
            $(#[doc = concat!("`", $name, "`")] $variant,)*
        }

        impl $type {
            /// Each, at the index that is its number in NCCL.
            pub const ALL: [Self; Self::NAMES.len()] = [$(Self::$variant),*];
            const NAMES: &[&str] = &[$($name),*];

            /// The one that has this number in NCCL.
            #[inline]
            pub fn from_number(number: i32) -> Option<Self> {
                Self::ALL.get(usize::try_from(number).ok()?).copied()
            }

            /// Its name in a table.
            pub fn name(self) -> &'static str {
                Self::NAMES[self as usize]
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.name())
            }
        }

        impl FromStr for $type {
            type Err = UnknownName;

            fn from_str(name: &str) -> Result<Self, UnknownName> {
                let name = letters(name);
                let found = Self::ALL.into_iter().find(|it| letters(it.name()) == name);
                found.ok_or(UnknownName(Self::NAMES))
            }
        }
    };
}

names! {
    /// A collective that NCCL asks its tuner about.
    Collective {
        Broadcast = "broadcast",
        Reduce = "reduce",
        AllGather = "allgather",
        ReduceScatter = "reducescatter",
        AllReduce = "allreduce",
    }
}

names! {
    /// The pattern in which ranks pass data on.
    Algorithm {
        Tree = "tree",
        Ring = "ring",
        CollNetDirect = "collnet_direct",
        CollNetChain = "collnet_chain",
        Nvls = "nvls",
        NvlsTree = "nvls_tree",
        Pat = "pat",
    }
}

names! {
    /// How a rank learns that data has arrived. LL and LL128 poll flags inside the data.
    Protocol {
        Ll = "ll",
        Ll128 = "ll128",
        Simple = "simple",
    }
}
