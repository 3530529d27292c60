//! Requests that wait while nothing happens. `benches/idle.rs` measures what that costs.

use std::pin::Pin;

use multirail::Request;

use super::*;

struct Task<T> {
    request: Request<T>,
    wakes: Arc<Unpark>,
    /// How many wakes there had been before the last poll.
    seen: Option<usize>,
}

impl<T> Task<T> {
    fn new(request: Request<T>) -> Self {
        Self {
            request,
            wakes: Arc::new(Unpark(thread::current(), AtomicUsize::new(0))),
            seen: None,
        }
    }

    fn wakes(&self) -> usize {
        self.wakes.1.load(Ordering::Relaxed)
    }

    /// Polls it for as long as it has been woken.
    fn run(&mut self) -> Option<Result<T, Error>> {
        let waker = Waker::from(Arc::clone(&self.wakes));
        while self.seen != Some(self.wakes()) {
            self.seen = Some(self.wakes());
            let context = &mut Context::from_waker(&waker);
            if let Poll::Ready(outcome) = Pin::new(&mut self.request).poll(context) {
                return Some(outcome);
            }
        }
        None
    }

    /// Runs it until it has not been woken for 200 ms, which fails if that never happens.
    fn settle(&mut self) {
        let is_quiet = |_| {
            assert!(self.run().is_none());
            thread::sleep(Duration::from_millis(200));
            self.seen == Some(self.wakes())
        };
        assert!((0..100).any(is_quiet), "it is woken for nothing");
    }

    fn finish(mut self) -> Result<T, Error> {
        loop {
            match self.run() {
                Some(outcome) => return outcome,
                None => thread::park(),
            }
        }
    }
}

#[test]
fn receives_sleep_until_their_messages_come_even_beyond_the_window() {
    let it = pair();
    let receive = |_| Task::new(it.receiver.receive(it.to.buffer(8).unwrap(), 0));
    let mut tasks = Vec::from_iter((0..=MAX_RECEIVES).map(receive));
    tasks[0].settle();
    tasks[MAX_RECEIVES].settle();
    for (salt, task) in tasks.into_iter().enumerate() {
        let sending = it.sender.send(patterned(&it.from, salt, 8), 0);
        assert!(*task.finish().unwrap() == pattern(salt, 8));
        sending.wait().unwrap();
    }
}

#[test]
fn an_accept_sleeps_until_a_peer_connects() {
    let it = pair();
    let listener = it.to.listen().unwrap();
    let mut accepting = Task::new(listener.accept());
    accepting.settle();
    let _sender = it.from.connect(&listener.handle()).wait().unwrap();
    accepting.finish().unwrap();
}

#[test]
fn a_send_sleeps_until_its_receive_is_posted() {
    let it = pair();
    let mut sending = Task::new(it.sender.send(patterned(&it.from, 0, MIB), 0));
    sending.settle();
    let receiving = it.receiver.receive(it.to.buffer(MIB).unwrap(), 0);
    sending.finish().unwrap();
    assert!(*receiving.wait().unwrap() == pattern(0, MIB));
}

#[test]
fn a_receive_that_sleeps_hears_that_its_sender_has_closed() {
    let it = pair();
    let mut receiving = Task::new(it.receiver.receive(it.to.buffer(8).unwrap(), 0));
    receiving.settle();
    drop(it.sender);
    assert_eq!(cause(receiving.finish()), TransferError::PeerClosed);
}

#[test]
fn a_notification_sleeps_at_an_agent_that_has_a_link() {
    let agent = |name| Runtime::new(Config::loopback(2))?.agent(0, name);
    let [from, to] = ["from", "to"].map(|name| agent(name).unwrap());
    let peer = from.add_peer(&to.address()).unwrap();
    for bytes in [b"links", b"wakes"] {
        let mut task = Task::new(to.notification());
        task.settle();
        let sending = peer.notify(bytes).unwrap();
        assert_eq!(task.finish().unwrap().bytes(), bytes);
        sending.wait().unwrap();
    }
}
