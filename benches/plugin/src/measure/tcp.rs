//! Two processes, with a connection each way. A socket between them is their standard input.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use anyhow::Result;
use multirail_nccl_abi::HANDLE_BYTES;
use multirail_nccl_abi::client::Handle;

use super::cores::Core;
use super::timing::{seconds_each, wall};
use crate::calls::{Connection, DEVICE, LoadedPlugin, leak};
use crate::stream::{Shape, Stream};

/// Half a round trip.
pub(crate) fn latency_ns(plugin: LoadedPlugin) -> Result<f64> {
    let round_trip = seconds(plugin, Shape::SMALL, |there, back, count| {
        (0..count).try_for_each(|_| there.run(1).and_then(|()| back.run(1)))
    })?;
    Ok(round_trip / 2.0 * 1e9)
}

pub(crate) fn messages_per_second(plugin: LoadedPlugin, shape: Shape) -> Result<f64> {
    let each = seconds(plugin, shape, |there, back, count| {
        there.run(count)?;
        back.run(1)
    })?;
    Ok(each.recip())
}

/// Times `exchange`, which both processes run with the leader's counts. The follower returns NaN.
fn seconds(
    plugin: LoadedPlugin,
    shape: Shape,
    exchange: fn(&mut Stream, &mut Stream, usize) -> Result<()>,
) -> Result<f64> {
    let mut peer = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (our_id, their_id) = (std::process::id(), &mut [0; 4]);
    peer.write_all(&our_id.to_le_bytes())?;
    peer.read_exact(their_id)?;
    let leads = our_id < u32::from_le_bytes(*their_id);

    let (sender, receiver) = connect(plugin, &mut peer)?;
    Core::pair()?[usize::from(leads)].pin()?;
    let stream = |sends: bool, shape| {
        let (sender, receiver) = (sends.then_some(sender), (!sends).then_some(receiver));
        Stream::between(plugin, sender, receiver, shape)
    };
    let (mut there, mut back) = (stream(leads, shape)?, stream(!leads, Shape::SMALL)?);
    if leads {
        return seconds_each(wall, |count| {
            peer.write_all(&count.to_le_bytes())?;
            exchange(&mut there, &mut back, count)
        });
    }
    let mut count = [0; size_of::<usize>()];
    while peer.read_exact(&mut count).is_ok() {
        exchange(&mut there, &mut back, usize::from_le_bytes(count))?;
    }
    Ok(f64::NAN)
}

fn connect(plugin: LoadedPlugin, peer: &mut UnixStream) -> Result<Connection> {
    let (rank, mut theirs) = (plugin.rank()?, Handle([0; HANDLE_BYTES]));
    let mut listener = rank.listen(DEVICE)?;
    peer.write_all(&listener.handle().0)?;
    peer.read_exact(&mut theirs.0)?;
    let (mut connector, mut ends) = (rank.connector(DEVICE, theirs), (None, None));
    loop {
        ends = match ends {
            (Some(sender), Some(receiver)) => return Ok(leak((sender, receiver))),
            (sender, receiver) => (
                sender.map_or_else(|| connector.connect(), |it| Ok(Some(it)))?,
                receiver.map_or_else(|| listener.accept(), |it| Ok(Some(it)))?,
            ),
        }
    }
}
