//! The time that operations take, where `EFA_SIM_MBPS` or `EFA_SIM_DELAY_US` is set.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use spin::mutex::SpinMutex;

use crate::device::limits;
use crate::settings::Settings;

#[derive(Debug)]
struct Link<T, R> {
    mbps: u64,
    delay: Duration,
    idle_at: Instant,
    /// Oldest first, each with when it arrives.
    in_flight: VecDeque<(Instant, T)>,
    replies: VecDeque<(Instant, R)>,
}

/// Each NIC's link, which carries its transfers `T` one after another, and brings back their
/// replies `R`.
#[derive(Debug)]
pub(super) struct Links<T, R> {
    links: SpinMutex<Vec<Link<T, R>>>,
    /// With speeds, only long payloads take time. Without, every transfer and reply takes the delay.
    pub(super) has_speeds: bool,
}

impl<T, R> Links<T, R> {
    /// Gives `None` if no link has a speed or a delay.
    pub(super) fn new(settings: &Settings) -> Option<Self> {
        let link = |nic| Link {
            mbps: settings.mbps.of(nic),
            delay: Duration::from_micros(settings.delay_us.of(nic)),
            idle_at: Instant::now(),
            in_flight: VecDeque::new(),
            replies: VecDeque::new(),
        };
        let links: Vec<_> = (0..settings.profile.nics).map(link).collect();
        let has_speeds = links.iter().any(|it| it.mbps > 0);
        (has_speeds || links.iter().any(|it| !it.delay.is_zero())).then(|| Self {
            links: SpinMutex::new(links),
            has_speeds,
        })
    }

    #[inline(always)]
    pub(super) fn delays(&self, bytes: usize) -> bool {
        !self.has_speeds || bytes > limits::PACKET_BYTES
    }

    pub(super) fn send(&self, nic: usize, bytes: usize, transfer: T) {
        let link = &mut self.links.lock()[nic];
        let nanos = (8000 * bytes as u64).checked_div(link.mbps).unwrap_or(0);
        link.idle_at = link.idle_at.max(Instant::now()) + Duration::from_nanos(nanos);
        link.in_flight
            .push_back((link.idle_at + link.delay, transfer));
    }

    /// Hands over each transfer that has arrived, and each reply that has come back.
    pub(super) fn deliver(&self, arrive: impl Fn(T) -> R, come_back: impl Fn(R)) {
        let now = Instant::now();
        for link in &mut *self.links.lock() {
            while let Some((time, transfer)) = link.in_flight.pop_front_if(|it| it.0 <= now) {
                match self.has_speeds {
                    true => come_back(arrive(transfer)),
                    false => (link.replies).push_back((time + link.delay, arrive(transfer))),
                }
            }
            while let Some((_, reply)) = link.replies.pop_front_if(|it| it.0 <= now) {
                come_back(reply);
            }
        }
    }

    pub(super) fn retain(&self, transfers: impl Fn(&T) -> bool, replies: impl Fn(&R) -> bool) {
        for link in &mut *self.links.lock() {
            link.in_flight.retain(|(_, it)| transfers(it));
            link.replies.retain(|(_, it)| replies(it));
        }
    }
}
