//! Errors by the thousand, and how many lines they take.

use multirail_nccl_abi::client::Handle;
use multirail_nccl_abi::client::log::Capture;
use multirail_nccl_abi::{HANDLE_BYTES, ResultCode};

use crate::job::Job;
use crate::rank::pair;
use crate::raw::assert_refused;
use crate::traffic::{Plan, Stream};

const ERRORS: usize = 2000;

/// How many warnings with `words` were written, and how many were said to be hidden.
fn tally(warnings: &[String], words: &str) -> (usize, usize) {
    let (mut written, mut hidden) = (0, 0);
    for warning in warnings.iter().filter(|warning| warning.contains(words)) {
        match warning.strip_prefix("NET/OFI Hid ") {
            Some(rest) => hidden += rest.split(' ').next().unwrap().parse::<usize>().unwrap(),
            None => written += 1,
        }
    }
    (written, hidden)
}

#[test]
fn connections_that_each_fail_once_and_calls_that_always_do_take_a_few_lines() {
    let job = Job::of(1).rails(1).set("MULTIRAIL_LIMIT_WARNINGS", "");
    job.run(|rank| {
        let (log, context) = (Capture::all_threads(), rank.init()?);
        let peer = rank.init()?;
        for index in 0..ERRORS {
            // Each is made after the last has failed, or they would share one line.
            let (sender, receiver) = pair(&peer, &context)?;
            let mut stream = Stream::new(&receiver, Plan::once(&[8]))?;
            stream.post()?;
            sender.close()?;
            assert!(stream.run_to(1).is_err());
            // No two of these have the same text.
            assert!(context.listen((1 + index) as _).is_err());
            let mut connector = context.connector(0, Handle([0; HANDLE_BYTES]));
            assert!(connector.connect().is_err());
        }
        peer.finalize()?;
        assert_refused(ResultCode::INVALID_ARGUMENT, "getProperties failed", || {
            context.properties(1).map(drop)
        });
        context.finalize()?;

        let warnings = log.warnings();
        for words in ["the peer closed", "listen failed", "connect failed"] {
            assert_eq!(tally(&warnings, words), (8, ERRORS - 8), "{warnings:#?}");
        }
        Ok(())
    });
}
