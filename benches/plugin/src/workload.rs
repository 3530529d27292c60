//! The repeated operations that are both timed and counted. One thread runs both ends.

use anyhow::{Result, ensure};

use crate::calls::{Host, Link, Regions};
use crate::fabric::Fabric;
use crate::stream::{Shape, Stream};

pub(crate) const MANY_REGIONS: usize = 10_000;

/// Does its operation so many times.
pub(crate) type Repeat = Box<dyn FnMut(usize) -> Result<()>>;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub(crate) enum Workload {
    Small,
    SendFirst,
    Window,
    Large,
    Test,
    Sendrecv,
    Hit,
    HitAmongMany,
}

impl Workload {
    pub(crate) const fn fabric(self) -> Fabric {
        match self {
            Self::Sendrecv => Fabric::EfaSendRecv,
            _ => Fabric::Efa,
        }
    }

    pub(crate) fn prepare(self, host: Host) -> Result<Repeat> {
        let link = host.ranks()?.connect()?;
        match self {
            Self::Small | Self::Sendrecv => messages(host, link, Shape::SMALL),
            Self::SendFirst => messages(host, link, Shape::SEND_FIRST),
            Self::Window => messages(host, link, Shape::WINDOW),
            Self::Large => messages(host, link, Shape::LARGE),
            Self::Test => tests(host, link),
            Self::Hit => hits(host, link, 16),
            Self::HitAmongMany => hits(host, link, MANY_REGIONS),
        }
    }
}

/// The numbers below `count`, in an order that is the same each time.
pub(crate) fn shuffled(count: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..count).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut order);
    order
}

fn messages(host: Host, link: Link, shape: Shape) -> Result<Repeat> {
    let mut stream = Stream::over(host, &[link], shape)?;
    Ok(Box::new(move |count| stream.run(count)))
}

fn tests(host: Host, link: Link) -> Result<Repeat> {
    // Some plugins finish connecting with their first message.
    Stream::over(host, &[link], Shape::SMALL)?.run(100)?;
    let mut receiver = Shape::SMALL.receiver(host, &link.1)?;
    while receiver.first_message().is_some() {
        receiver.post(1)?;
    }
    Ok(Box::new(move |count| {
        for _ in 0..count {
            ensure!(receiver.reap()? == 0, "a receive ended without a send");
        }
        Ok(())
    }))
}

fn hits(host: Host, link: Link, regions: usize) -> Result<Repeat> {
    let (order, regions) = (shuffled(regions), Regions::new(host, &link.0, regions)?);
    order.iter().try_for_each(|&index| regions.hold(index))?;
    let mut order = order.into_iter().cycle();
    Ok(Box::new(move |count| {
        (order.by_ref().take(count)).try_for_each(|index| regions.touch(index))
    }))
}
