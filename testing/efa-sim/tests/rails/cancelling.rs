//! Writes that hang, and the initiator endpoint that is replaced to stop them.

use multirail_core::rail::{Confirm, Post, Rail as _};

use crate::harness::{MESSAGE, Operation, Pair, TARGET, open};
use crate::nic;
use crate::process::{passes, put};

const LEN: usize = 1 << 20;

#[test]
fn a_write_that_hangs_reads_nothing_after_a_cancel() {
    for unsolicited in ["true", "false"] {
        // Strict mode would also end the process if a source changed under a write.
        let settings = [("STRICT", "true"), ("UNSOLICITED_WRITES", unsolicited)];
        passes(&settings, || {
            let mut pair = Pair::on(&open(&nic(0)), &open(&nic(1)), LEN);
            put("cuts", "1:3:requests:silent");
            pair.near.fill(&vec![1; LEN]);
            pair.post(pair.write(TARGET, LEN, 7), 9);
            pair.run_until(|pair| pair.far.contents().contains(&1));

            pair.near.rail.cancel_rma().unwrap();
            pair.near.fill(&vec![255; LEN]);
            put("cuts", "");
            // This write reuses the token, and so the context, of the one that was never reported.
            pair.assert_write_lands(TARGET, 8);
            assert!(!pair.far.contents().contains(&255));
        });
    }
}

#[test]
fn a_message_in_flight_survives_a_cancel() {
    passes(&[], || {
        let mut pair = Pair::new(&nic(0), 4096);
        let (to, len, confirm) = (MESSAGE, 4096, Confirm::Delivered);
        pair.post(Operation::Send { to, len, confirm }, 1);
        pair.near.rail.cancel_rma().unwrap();
        let posted = pair.far.post(Operation::Receive { len }, 2);
        assert_eq!(posted, Ok(Post::Accepted));
        pair.await_events(1, 1);
        assert_eq!((pair.near.only_done(), pair.far.only_done()), (1, 2));
    });
}
