//! `FI_SOURCE`.

use libfabric_sys::bindgen as sys;

use crate::client::{ANY, Node, context, introduce, offer, pair};
use crate::instant::INSTANT;
use crate::process::passes;

const NOT_AVAILABLE: u64 = u64::MAX;

impl Node {
    fn next_source(self) -> u64 {
        self.await_entry();
        let (mut entry, mut source) = (sys::fi_cq_data_entry::default(), 77);
        // SAFETY: see the client's note.
        let count =
            unsafe { sys::fi_cq_readfrom(self.queue, (&raw mut entry).cast(), 1, &mut source) };
        assert_eq!(count, 1);
        source
    }

    /// The source that `there` reports for a message from here.
    fn source_at(self, there: Self) -> u64 {
        assert_eq!(there.receive(there.memory(8, ANY), context()), 0);
        assert_eq!(self.end(self.send(self.memory(8, ANY))), 0);
        there.next_source()
    }
}

#[test]
fn messages_and_immediates_name_their_sender_if_it_is_in_the_vector() {
    for settings in [&[][..], &[INSTANT]] {
        passes(settings, || {
            let node = || Node::on(offer(|hints| hints.caps |= sys::FI_SOURCE).unwrap(), 0);
            let ((first, there), second) = (introduce(node(), node()), node());
            second.insert(there.name());
            assert_eq!(second.source_at(there), NOT_AVAILABLE);
            assert_eq!(there.insert(second.name()), 1);
            assert_eq!([first, second].map(|it| it.source_at(there)), [0, 1]);

            let (source, target) = (second.memory(8, ANY), there.memory(8, ANY));
            assert_eq!(second.write(source, target, Some(5)), 0);
            assert_eq!([there, second].map(Node::next_source), [1, NOT_AVAILABLE]);

            let (here, unasked) = pair();
            assert_eq!(here.source_at(unasked), NOT_AVAILABLE);
        });
    }
}
