//! The time that a long payload takes on its NIC's link, where `EFA_SIM_MBPS` gives the links speeds.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use spin::mutex::SpinMutex;

use crate::settings::Settings;

#[derive(Debug)]
struct Link<T> {
    mbps: u64,
    delay: Duration,
    idle_at: Instant,
    /// Oldest first, each with when it arrives.
    in_flight: VecDeque<(Instant, T)>,
}

/// Each NIC's link, which carries its transfers `T` one after another.
#[derive(Debug)]
pub(super) struct Links<T>(SpinMutex<Vec<Link<T>>>);

impl<T> Links<T> {
    /// Gives `None` if no link has a speed.
    pub(super) fn new(settings: &Settings) -> Option<Self> {
        let link = |nic| Link {
            mbps: settings.mbps.of(nic),
            delay: Duration::from_micros(settings.delay_us.of(nic)),
            idle_at: Instant::now(),
            in_flight: VecDeque::new(),
        };
        let links: Vec<_> = (0..settings.profile.nics).map(link).collect();
        (links.iter().any(|it| it.mbps > 0)).then(|| Self(SpinMutex::new(links)))
    }

    pub(super) fn send(&self, nic: usize, bytes: usize, transfer: T) {
        let link = &mut self.0.lock()[nic];
        let nanos = (8000 * bytes as u64).checked_div(link.mbps).unwrap_or(0);
        link.idle_at = link.idle_at.max(Instant::now()) + Duration::from_nanos(nanos);
        link.in_flight
            .push_back((link.idle_at + link.delay, transfer));
    }

    /// Hands over each transfer that has arrived.
    pub(super) fn deliver(&self, mut arrive: impl FnMut(T)) {
        let now = Instant::now();
        for link in &mut *self.0.lock() {
            while let Some((_, transfer)) = link.in_flight.pop_front_if(|it| it.0 <= now) {
                arrive(transfer);
            }
        }
    }

    pub(super) fn discard(&self, is_unwanted: impl Fn(&T) -> bool) {
        for link in &mut *self.0.lock() {
            link.in_flight.retain(|(_, it)| !is_unwanted(it));
        }
    }
}
