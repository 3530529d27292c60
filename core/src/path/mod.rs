//! Peers, the routes to them, and which rails work.

mod health;
mod peer;
mod route;
mod route_cache;

pub(crate) use self::health::{Health, ProbeReason, Verdict};
pub(crate) use self::peer::PeerState;
pub(crate) use self::route::{Route, RouteKey, SharedRoute};
pub(crate) use self::route_cache::RouteCache;
