//! All that is behind an engine's lock.
//!
//! The [`Driver`] polls, dispatches completions to [`connections`], runs other threads' commands and
//! keeps time. [`failover`] deals with whatever goes wrong on a rail.

mod abort_run;
mod connection;
mod connections;
mod driver;
mod failover;
mod mailbox;
mod protocols;
mod scan;
mod waiter;

pub(crate) use self::connection::Connection;
pub(crate) use self::driver::Driver;
pub(crate) use self::mailbox::{Command, Job, Mailbox};
pub(crate) use self::waiter::Waiter;
