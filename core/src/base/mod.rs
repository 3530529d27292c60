//! The limits, identifiers, errors and timeouts that every layer uses.

mod bits;
mod error;
pub(crate) mod heap;
mod hint;
mod host;
mod ids;
mod limits;
mod process;
mod protocol_id;
pub(crate) mod timeouts;

pub(crate) use self::bits::{RailSet, bits};
pub use self::error::{Error, HandleError};
pub(crate) use self::error::{PathError, Result};
pub(crate) use self::hint::rarely;
pub use self::host::HostName;
pub use self::ids::RequestId;
pub(crate) use self::ids::{BufferId, ConnectionId, StepId};
pub use self::limits::*;
pub use self::process::ProcessName;
pub(crate) use self::protocol_id::VERSION;
pub use self::protocol_id::{Protocol, ProtocolId};
