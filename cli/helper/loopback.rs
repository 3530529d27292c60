//! A checked transfer from one NIC to itself.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use multirail::config::Config;
use multirail::{Request, Runtime};
use multirail_cli::pattern::Pattern;

/// A size that may go as an eager message, and a size that goes as a write.
const SIZES: [usize; 2] = [64, 256 << 10];
const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// Makes `nic` a device by itself, so that no other rail can stand in for it.
pub(crate) fn transfer(mut config: Config, nic: &str, time: Duration) -> Result<()> {
    (config.interfaces, config.force_num_rails) = (vec![nic.into()], 1);
    let endpoint = Runtime::new(config)?.open(0)?;

    let clock = Clock {
        start: Instant::now(),
        time,
    };
    let listener = endpoint.listen()?;
    let (connecting, accepting) = (endpoint.connect(&listener.handle()), listener.accept());
    let sender = clock.wait(connecting).context("connecting")?;
    let receiver = clock.wait(accepting).context("accepting")?;
    for (size, number) in SIZES.into_iter().zip(0..) {
        let pattern = Pattern::of_message(number);
        let (mut from, mut into) = (endpoint.buffer(size)?, endpoint.buffer(size)?);
        pattern.fill(&mut from);
        pattern.complement().fill(&mut into);
        let receiving = receiver.receive(into, 0);
        clock.wait(sender.send(from, 0)).context("sending")?;
        let received = clock.wait(receiving).context("receiving")?;
        ensure!(
            received.len() == size,
            "{} of {size} bytes arrived",
            received.len()
        );
        pattern.check(&received, size).context("wrong data")?;
    }
    Ok(())
}

struct Clock {
    start: Instant,
    time: Duration,
}

impl Clock {
    fn wait<T>(&self, mut request: Request<T>) -> Result<T> {
        loop {
            if let Some(outcome) = request.test()? {
                return Ok(outcome);
            }
            ensure!(
                self.start.elapsed() < self.time,
                "no answer in {:.1?}",
                self.time
            );
            thread::sleep(POLL_INTERVAL);
        }
    }
}
