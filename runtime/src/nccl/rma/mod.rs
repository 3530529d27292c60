//! NCCL's RMA and GIN: puts, gets and signals among a group of ranks.
//!
//! Each module imports only those before it in this table.
//!
//! | Module | Decides |
//! | --- | --- |
//! | `support` | whether to offer them at all |
//! | `exchange` | how the ranks of a group gather what each has to say |
//! | `window` | how memory is registered on every rank |
//! | `group` | what a collComm holds, and which streams its contexts get |
//! | `proxy` | how data calls become transfers, and what follows their failure |
//! | `instances` | how long instances and listeners live |
//!
//! The tests that these modules name are in `ffi/tests/plugin/rma/`.

mod exchange;
mod group;
mod instances;
mod proxy;
mod support;
mod window;

pub use self::group::{ContextSet, Group};
pub use self::instances::{Instance, close_listener, connect, finalize, init, listen};
pub use self::proxy::{Place, Proxy, Request, Span, Target};
pub use self::support::{Unsupported, check_support};
pub use self::window::{Window, WindowSpec};
