//! Which of LL, LL128 and Simple NCCL's variables let it choose.

use std::fmt;

use multirail_core::rdma::HostName;
use multirail_nccl_abi::integer_param;

use crate::environment;
use crate::tuning::{Collective, Protocol};

pub(super) const PROTO: &str = "NCCL_PROTO";
pub(super) const LL_THRESHOLD: &str = "NCCL_P2P_LL_THRESHOLD";

const COLLECTIVES: [Collective; 5] = Collective::ALL;

/// Each collective has a set of these, with a bit for each.
const NAMES: [&str; 3] = ["LL", "LL128", "simple"];
const ALL: u32 = 0b111;
const SIMPLE: u32 = 0b100;
/// NCCL's default is not [`ALL`]: it leaves out LL128 on some hardware.
const UNSET: u32 = 0b1111;
/// The width of one collective's set.
const BITS: usize = 4;

const SENDRECV_LL: u32 = 1 << (BITS * COLLECTIVES.len());

/// [`BITS`] for each of [`COLLECTIVES`], and then [`SENDRECV_LL`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Protocols(pub(super) u32);

impl Protocols {
    /// How many bits it takes.
    pub(super) const BITS: u32 = SENDRECV_LL.ilog2() + 1;

    pub(super) fn from_env() -> Self {
        Self::read(|name| environment::get(name).map(|value| value.to_string_lossy().into()))
    }

    pub(super) fn read(variable: impl Fn(&str) -> Option<String>) -> Self {
        let number = |name| integer_param(&variable(name)?);
        // Send/recv ignores NCCL_PROTO, and uses LL on any connection that has a buffer for it.
        let has_ll_buffers = number("NCCL_ALLOC_P2P_NET_LL_BUFFERS") == Some(1)
            || number("NCCL_NET_SHARED_BUFFERS") == Some(0);
        let uses_ll = has_ll_buffers && number(LL_THRESHOLD) != Some(0);
        let sets = parse(&variable(PROTO).unwrap_or_default());
        Self((sets.iter().rev()).fold(u32::from(uses_ll), |bits, set| bits << BITS | set))
    }

    fn by_collective(self) -> [u32; COLLECTIVES.len()] {
        std::array::from_fn(|index| self.0 >> (BITS * index) & UNSET)
    }

    pub(super) fn collectives_are_simple(self) -> bool {
        self.by_collective().iter().all(|&set| set == SIMPLE)
    }

    pub(super) fn allows(self, collective: Collective, protocol: Protocol) -> bool {
        self.by_collective()[collective as usize] >> protocol as u32 & 1 == 1
    }

    pub(super) fn is_default_for(self, collective: Collective) -> bool {
        self.by_collective()[collective as usize] == UNSET
    }

    pub(super) fn is_unset(self) -> bool {
        self.by_collective() == [UNSET; _]
    }

    pub(super) fn every_collective_has_simple(self) -> bool {
        self.by_collective().iter().all(|set| set & SIMPLE != 0)
    }

    /// Whether a tuner that withholds LL and LL128 would change any choice.
    pub(super) fn offers_simple_beside_ll(self) -> bool {
        (self.by_collective().iter()).any(|&set| set & SIMPLE != 0 && set != SIMPLE)
    }

    pub(super) fn leaves_a_collective_none(self) -> bool {
        self.by_collective().contains(&0)
    }

    pub(super) fn sendrecv_uses_ll(self) -> bool {
        self.0 & SENDRECV_LL != 0
    }
}

/// NCCL takes a list of protocols, or after `^` a list of those to leave out. From 2.24 more may
/// follow, each for one collective, as in `LL,simple;allreduce:^LL`.
fn parse(value: &str) -> [u32; COLLECTIVES.len()] {
    let mut sets = [UNSET; _];
    for entry in value.trim().split(';').filter(|it| !it.is_empty()) {
        let (only, list) = entry.split_once(':').unwrap_or(("", entry));
        let is_listed = |name: &str| {
            (list.trim_start_matches('^').split(',')).any(|it| it.eq_ignore_ascii_case(name))
        };
        let listed =
            (NAMES.iter().rev()).fold(0, |set, name| set << 1 | u32::from(is_listed(name)));
        for (set, collective) in sets.iter_mut().zip(COLLECTIVES) {
            if only.is_empty() || only.eq_ignore_ascii_case(collective.name()) {
                *set = if list.starts_with('^') {
                    ALL ^ listed
                } else {
                    listed
                };
            }
        }
    }
    sets
}

/// Writes the protocols as a value of `NCCL_PROTO`.
impl fmt::Display for Protocols {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |set: u32| match set {
            UNSET => "unset".into(),
            0 => "none".into(),
            _ => {
                let chosen = (0..NAMES.len()).filter(|bit| set >> bit & 1 == 1);
                Vec::from_iter(chosen.map(|bit| NAMES[bit])).join(",")
            }
        };
        let sets = self.by_collective();
        let count = |set: &u32| sets.iter().filter(|&it| it == set).count();
        let usual = sets.into_iter().max_by_key(count).unwrap_or(UNSET);
        f.write_str(&list(usual))?;
        let mut others = (COLLECTIVES.iter().zip(sets)).filter(|&(_, set)| set != usual);
        others.try_for_each(|(collective, set)| write!(f, ";{collective}:{}", list(set)))
    }
}

/// Tells the operator how this host's protocols differ from its peer's, and what to set.
pub(super) fn disagreement(
    (here, ours): (HostName, Protocols),
    (there, theirs): (HostName, Protocols),
) -> String {
    if ours.by_collective() != theirs.by_collective() {
        return format!(
            "{PROTO} is {ours} here on {here}, and {theirs} on {there}, so NCCL would hang. Give \
             every rank the same value. {PROTO}=simple suits any mix of hosts"
        );
    }
    let (with, without) = match ours.sendrecv_uses_ll() {
        true => (here, there),
        false => (there, here),
    };
    format!(
        "send/recv would use LL on {with}, and not on {without}, so NCCL would hang. Set \
         {LL_THRESHOLD}=0 on every rank"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(value: &str) -> Protocols {
        Protocols::read(|name| (name == PROTO).then(|| value.into()))
    }

    #[test]
    fn only_a_value_that_rules_out_both_ll_protocols_is_safe() {
        for safe in [
            "simple",
            "Simple",
            " SIMPLE\r",
            "^LL,LL128",
            "^ll128,ll",
            "simple;reduce:^LL,LL128",
        ] {
            assert!(of(safe).collectives_are_simple(), "{safe}");
            assert_eq!(of(safe), of("simple"));
        }
        for risky in [
            "",
            "LL",
            "LL128",
            "simple,LL",
            "^LL",
            "^LL128",
            "^simple",
            "allreduce:simple",
            "simple;AllGather:LL",
        ] {
            assert!(!of(risky).collectives_are_simple(), "{risky}");
        }
    }

    #[test]
    fn a_value_is_shown_by_what_it_means() {
        for (value, shown) in [
            ("", "unset"),
            ("Simple,ll128,LL", "LL,LL128,simple"),
            ("^LL128", "LL,simple"),
            ("\x1b[2J", "none"),
            ("AllReduce:^ll", "unset;allreduce:LL128,simple"),
            ("simple;broadcast:LL", "simple;broadcast:LL"),
            ("^LL128;reduce:LL128;", "LL,simple;reduce:LL128"),
        ] {
            assert_eq!(of(value).to_string(), shown);
        }
    }
}
