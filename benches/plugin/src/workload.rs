//! The repeated operations that are both timed and counted. One thread runs both ends.

use anyhow::{Result, ensure};

use crate::calls::{Connection, LoadedPlugin, Regions};
use crate::fabric::Fabric;
use crate::proxy::{Collective, Proxy};
use crate::puts::{Pattern, Puts};
use crate::stream::{Shape, Stream};

pub(crate) const MANY_REGIONS: usize = 10_000;

/// Does a workload's operation the given number of times.
pub(crate) type Repeat = Box<dyn FnMut(usize) -> Result<()>>;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub(crate) enum Workload {
    ProxySmall,
    ProxyMedium,
    ProxyLarge,
    ProxySendrecv,
    Small,
    SendFirst,
    Window,
    Large,
    Test,
    Sendrecv,
    Hit,
    HitAmongMany,
    SignalSmall,
    SignalMedium,
    SignalContexts,
    Put,
}

impl Workload {
    pub(crate) const fn fabric(self) -> Fabric {
        match self {
            Self::ProxySendrecv | Self::Sendrecv => Fabric::EfaSendRecv,
            Self::SignalSmall | Self::SignalMedium | Self::SignalContexts | Self::Put => {
                Fabric::Rma
            }
            _ => Fabric::Efa,
        }
    }

    pub(crate) fn prepare(self, plugin: LoadedPlugin) -> Result<Repeat> {
        let link = || plugin.ranks()?.connect();
        match self {
            Self::ProxySmall | Self::ProxySendrecv => collectives(plugin, Collective::SMALL),
            Self::ProxyMedium => collectives(plugin, Collective::MEDIUM),
            Self::ProxyLarge => collectives(plugin, Collective::LARGE),
            Self::Small | Self::Sendrecv => messages(plugin, link()?, Shape::SMALL),
            Self::SendFirst => messages(plugin, link()?, Shape::SEND_FIRST),
            Self::Window => messages(plugin, link()?, Shape::WINDOW),
            Self::Large => messages(plugin, link()?, Shape::LARGE),
            Self::Test => tests(plugin, link()?),
            Self::Hit => hits(plugin, link()?, 16),
            Self::HitAmongMany => hits(plugin, link()?, MANY_REGIONS),
            Self::SignalSmall => puts(plugin, Pattern::SIGNAL_SMALL),
            Self::SignalMedium => puts(plugin, Pattern::SIGNAL_MEDIUM),
            Self::SignalContexts => puts(plugin, Pattern::SIGNAL_CONTEXTS),
            Self::Put => puts(plugin, Pattern::PLAIN),
        }
    }
}

/// The numbers below `count`, in an order that is the same each time.
pub(crate) fn shuffled(count: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..count).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut order);
    order
}

fn collectives(plugin: LoadedPlugin, collective: Collective) -> Result<Repeat> {
    let mut proxy = Proxy::new(plugin, collective)?;
    Ok(Box::new(move |count| proxy.run(count)))
}

fn puts(plugin: LoadedPlugin, pattern: Pattern) -> Result<Repeat> {
    let mut puts = Puts::new(plugin, pattern)?;
    Ok(Box::new(move |count| puts.run(count)))
}

fn messages(plugin: LoadedPlugin, link: Connection, shape: Shape) -> Result<Repeat> {
    let mut stream = Stream::over(plugin, &[link], shape)?;
    Ok(Box::new(move |count| stream.run(count)))
}

fn tests(plugin: LoadedPlugin, link: Connection) -> Result<Repeat> {
    // Some plugins finish connecting with their first message.
    Stream::over(plugin, &[link], Shape::SMALL)?.run(100)?;
    let mut receiver = Shape::SMALL.receiver(plugin, &link.1)?;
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

fn hits(plugin: LoadedPlugin, link: Connection, regions: usize) -> Result<Repeat> {
    let (order, regions) = (shuffled(regions), Regions::new(plugin, &link.0, regions)?);
    order
        .iter()
        .try_for_each(|&index| regions.register_and_keep(index))?;
    let mut order = order.into_iter().cycle();
    Ok(Box::new(move |count| {
        (order.by_ref().take(count)).try_for_each(|index| regions.register_and_deregister(index))
    }))
}
