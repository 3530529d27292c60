//! Endpoints' addresses, on libfabric's `tcp`. Nothing is ever sent to one.

use std::sync::LazyLock;

use arbitrary::Arbitrary;
use multirail_core::rail::{Address, Directory as _, Domain as _, Rail as _};
use multirail_fabric::{AddressFamily, Domain, Query, find_nics};

use crate::edit::{Edit, garble};
use crate::{Outcome, decode};

static LOOPBACK: LazyLock<Domain> = LazyLock::new(|| {
    let query = Query {
        provider: Some("tcp"),
        ..Query::default()
    };
    let nics = find_nics(&query).unwrap();
    let loopback = nics.iter().find(|nic| {
        let nic = nic.description();
        (&*nic.provider, &*nic.domain, nic.family) == ("tcp", "lo", AddressFamily::Ipv4)
    });
    Domain::open(loopback.unwrap(), Domain::MIN_QUEUE_DEPTH).unwrap()
});

#[derive(Arbitrary, Debug)]
struct Step {
    /// Which of the genuine addresses it starts as.
    original: bool,
    /// Which of the peers so far is dropped first.
    forget: Option<u8>,
    edits: Vec<Edit>,
}

/// Resolves and forgets garbled addresses. Genuine ones must still resolve, known or new.
pub fn addresses(input: &[u8]) -> Outcome {
    let steps: Vec<Step> = decode(input);
    let rail = LOOPBACK.open_rail().unwrap();
    let (directory, genuine) = (rail.directory(), [rail.address(), rail.landing_address()]);
    let _known = directory.resolve(&genuine[0]).unwrap();
    let (mut peers, mut outcome) = (Vec::new(), Outcome::Unread);
    for step in steps {
        if let Some(index) = step.forget.filter(|_| !peers.is_empty()) {
            peers.swap_remove(usize::from(index) % peers.len());
        }
        let forged = garble(genuine[usize::from(step.original)].as_bytes(), &step.edits);
        let Some(forged) = Address::new(&forged).filter(|it| !genuine.contains(it)) else {
            continue;
        };
        let peer = directory.resolve(&forged);
        outcome = outcome.max(peer.as_ref().map_or(Outcome::Failed, |_| Outcome::Worked));
        peers.extend(peer);
        for address in &genuine {
            let refusal = directory.resolve(address).err();
            assert_eq!(refusal, None, "{address:?}, after {forged:?}");
        }
    }
    outcome
}
