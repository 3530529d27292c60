//! Settings, from environment variables or from an embedder.
//!
//! [`Config`] holds the values, and names the variable that sets each.

mod ignored;
mod report;
mod spelling;
mod syntax;
mod table;
#[cfg(test)]
mod tests;

pub use multirail_core::rdma::Protocol;

pub use self::ignored::IGNORED;
pub use self::report::{NcclVariable, Note, Origin, Report, Variable};
pub use self::table::{BadValue, Config, SETTINGS, Setting};
