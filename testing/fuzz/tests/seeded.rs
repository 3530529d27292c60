//! Each fuzz target, on random inputs that are the same in every run.

use std::collections::BTreeMap;
use std::panic;

use multirail_fuzz::Outcome;

fn holds(body: fn(&[u8]) -> Outcome, inputs: u64, len_max: usize) {
    let mut outcomes = BTreeMap::<_, usize>::new();
    for seed in 0..inputs {
        let mut random = fastrand::Rng::with_seed(seed);
        // A long input is all but sure to break something, so some are short.
        let mut input = vec![0; random.usize(..=len_max) >> [0, 0, 0, 6][random.usize(..4)]];
        random.fill(&mut input);
        let outcome = panic::catch_unwind(|| body(&input));
        let outcome = outcome.unwrap_or_else(|_| panic!("seed {seed} fails"));
        *outcomes.entry(outcome).or_default() += 1;
    }
    println!("{outcomes:?}");
    assert!(
        outcomes
            .keys()
            .eq(&[Outcome::Unread, Outcome::Failed, Outcome::Worked])
    );
}

#[test]
fn forged_messages_harm_no_other_connection() {
    holds(multirail_fuzz::messages, 60, 4096);
}

#[test]
fn forged_messages_on_a_link_reach_nothing_outside_a_region() {
    holds(multirail_fuzz::links, 40, 4096);
}

#[test]
fn a_garbled_handle_connects_only_with_the_token() {
    holds(multirail_fuzz::handles, 400, 40);
}

#[test]
fn only_a_genuine_remote_buffer_is_reached_and_only_in_bounds() {
    holds(multirail_fuzz::remote_buffers, 400, 60);
}

#[test]
fn garbled_addresses_shut_out_no_genuine_one() {
    holds(multirail_fuzz::addresses, 1000, 200);
}
