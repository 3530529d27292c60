//! How many receives a rail offers.

use multirail_core::rail::{Post, Rail as _};

use crate::harness::{Node, Operation, open};
use crate::nic;
use crate::process::{EFA, passes};

#[test]
fn efa_direct_takes_thousands_where_the_efa_fabric_keeps_its_own() {
    for (settings, receives) in [(&[][..], 2048), (&[EFA], 64)] {
        passes(settings, || {
            let mut node = Node::new(&open(&nic(0)), 8);
            let limits = node.rail.limits();
            assert_eq!(limits.receives, receives);
            for token in limits.transmits..limits.transmits + receives {
                let posted = node.post(Operation::Receive { len: 8 }, token as u16);
                assert_eq!(posted, Ok(Post::Accepted));
            }
        });
    }
}
