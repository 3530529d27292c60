//! What is measured.

use anyhow::{Context, Result};

use self::Unit::{BytesPerSecond, Kib, Nanoseconds, PerSecond, Percent, Times};
use crate::bare::Completion;
use crate::calls::LoadedPlugin;
use crate::fabric::Fabric::{
    self, DelayedRma, Efa, EfaSendRecv, EvenEfa, Rma, Tcp, UnevenEfa, UnevenRma,
};
use crate::fabric::{EVEN_MBPS, UNEVEN_MBPS};
use crate::measure::{cpu_ns, one_sided, pages, scaling, setup, tcp, uneven_percent};
use crate::puts::Pattern;
use crate::stream::Shape;
use crate::workload::Workload;

#[derive(Debug)]
pub(crate) struct Figure {
    pub(crate) name: &'static str,
    pub(crate) title: &'static str,
    pub(crate) fabric: Fabric,
    pub(crate) unit: Unit,
    pub(crate) measure: Measure,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Measure {
    Plugin(fn(LoadedPlugin) -> Result<f64>),
    /// Of the `multirail` crate that is built in, so another plugin has no such figure.
    Crate(fn() -> Result<f64>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unit {
    Nanoseconds,
    Kib,
    PerSecond,
    BytesPerSecond,
    Percent,
    Times,
}

impl Unit {
    /// Whether such a figure is a ratio already, and so has none to the other plugin's.
    pub(crate) fn is_relative(self) -> bool {
        matches!(self, Percent | Times)
    }

    pub(crate) fn is_a_rate(self) -> bool {
        matches!(self, PerSecond | BytesPerSecond)
    }
}

impl Figure {
    pub(crate) fn named(name: &str) -> Result<&'static Self> {
        FIGURES.iter().find(|it| it.name == name).with_context(|| {
            let names: Vec<_> = FIGURES.iter().map(|it| it.name).collect();
            format!("the figures are {}", names.join(", "))
        })
    }
}

macro_rules! figures {
    ($($kind:ident: $($name:literal, $title:literal, $fabric:expr, $unit:expr, $measure:expr;)*)*) => {
        &[$($(Figure {
            name: $name,
            title: $title,
            fabric: $fabric,
            unit: $unit,
            measure: Measure::$kind($measure),
        },)*)*]
    };
}

pub(crate) static FIGURES: &[Figure] = figures! {
    Plugin:
    "proxy-small", "Proxy: CPU per 256 B message, 2 channels", Efa, Nanoseconds,
        |plugin| cpu_ns(plugin, Workload::ProxySmall);
    "proxy-medium", "Proxy: CPU per 32 KiB message, 16 channels", Efa, Nanoseconds,
        |plugin| cpu_ns(plugin, Workload::ProxyMedium);
    "proxy-large", "Proxy: CPU per 1 MiB message, 16 channels", Efa, Nanoseconds,
        |plugin| cpu_ns(plugin, Workload::ProxyLarge);
    "proxy-sendrecv", "Proxy: CPU per 256 B message, SENDRECV", EfaSendRecv, Nanoseconds,
        |plugin| cpu_ns(plugin, Workload::ProxySendrecv);
    "small", "CPU per 8 B message", Efa, Nanoseconds,
        |plugin| cpu_ns(plugin, Workload::Small);
    "send-first", "CPU per 8 B message, send posted first", Efa, Nanoseconds,
        |plugin| cpu_ns(plugin, Workload::SendFirst);
    "window", "CPU per 8 B message, 8 in flight", Efa, Nanoseconds,
        |plugin| cpu_ns(plugin, Workload::Window);
    "large", "CPU per 512 KiB message, 8 in flight", Efa, Nanoseconds,
        |plugin| cpu_ns(plugin, Workload::Large);
    "test", "test of a waiting request", Efa, Nanoseconds,
        |plugin| cpu_ns(plugin, Workload::Test);
    "sendrecv", "CPU per 8 B message, SENDRECV", EfaSendRecv, Nanoseconds,
        |plugin| cpu_ns(plugin, Workload::Sendrecv);
    "hit", "regMr hit and deregMr, 16 regions", Efa, Nanoseconds,
        |plugin| cpu_ns(plugin, Workload::Hit);
    "hit-among-many", "regMr hit and deregMr, 10,000 regions", Efa, Nanoseconds,
        |plugin| cpu_ns(plugin, Workload::HitAmongMany);
    "miss", "regMr miss, up to 10,000 regions", Efa, Nanoseconds,
        setup::miss_ns;
    "connect", "Time to connect", Efa, Nanoseconds,
        setup::connect_ns;
    "memory", "Memory per connection, both ends", Efa, Kib,
        setup::connection_kib;
    "communicator", "Memory per communicator", Efa, Kib,
        setup::communicator_kib;
    "slow-rail", "Bandwidth with one rail at quarter speed", UnevenEfa, Percent,
        uneven_percent;
    "tcp-latency", "tcp: 8 B, one way", Tcp, Nanoseconds,
        tcp::latency_ns;
    "tcp-rate", "tcp: 8 B, 8 in flight", Tcp, PerSecond,
        |plugin| tcp::messages_per_second(plugin, Shape::WINDOW);
    "tcp-bandwidth", "tcp: 512 KiB, 8 in flight", Tcp, BytesPerSecond,
        |plugin| Ok(tcp::messages_per_second(plugin, Shape::LARGE)? * Shape::LARGE.bytes as f64);
    "churn", "Rate while a thread connects and registers", Efa, Percent,
        scaling::churn_percent;
    "open-1000", "CPU per message, 1,000 connections open", Efa, Times,
        |plugin| scaling::cost_among_connections(plugin, 1000, 1);
    "open-10000", "CPU per message, 10,000 connections open", Efa, Times,
        |plugin| scaling::cost_among_connections(plugin, 10_000, 1);
    "active-64", "CPU per message, 64 of 10,000 active", Efa, Times,
        |plugin| scaling::cost_among_connections(plugin, 10_000, 64);
    "two-threads", "Rate of two engines on two threads", Efa, Times,
        scaling::two_threads;
    "idle", "An idle process's share of a core", Efa, Percent,
        setup::idle_percent;
    "signal-latency", "Put of 8 B to its signal, 10 µs of delay", DelayedRma, Nanoseconds,
        one_sided::latency_ns;
    "signal-small-all", "CPU per signalled put of 8 B, all threads", Rma, Nanoseconds,
        |plugin| one_sided::cpu_ns(plugin, Pattern::SIGNAL_SMALL);
    "signal-medium-all", "CPU per signalled put of 16 KiB, all threads", Rma, Nanoseconds,
        |plugin| one_sided::cpu_ns(plugin, Pattern::SIGNAL_MEDIUM);
    "signal-small", "CPU per signalled put of 8 B", Rma, Nanoseconds,
        |plugin| one_sided::cpu_without_spinning_ns(plugin, Pattern::SIGNAL_SMALL);
    "signal-medium", "CPU per signalled put of 16 KiB", Rma, Nanoseconds,
        |plugin| one_sided::cpu_without_spinning_ns(plugin, Pattern::SIGNAL_MEDIUM);
    "signal-contexts", "CPU per signalled put of 8 B, 16 contexts", Rma, Nanoseconds,
        |plugin| one_sided::cpu_without_spinning_ns(plugin, Pattern::SIGNAL_CONTEXTS);
    "put", "CPU per plain put of 8 B", Rma, Nanoseconds,
        |plugin| one_sided::cpu_without_spinning_ns(plugin, Pattern::PLAIN);
    "put-slow-rail", "Puts with one rail at quarter speed", UnevenRma, Percent,
        one_sided::uneven_percent;

    Crate:
    "pages-16k", "Bandwidth in pages of 16 KiB", EvenEfa, Percent,
        || pages::percent(16 << 10, EVEN_MBPS);
    "pages-64k", "Bandwidth in pages of 64 KiB", EvenEfa, Percent,
        || pages::percent(64 << 10, EVEN_MBPS);
    "pages-16k-slow-rail", "Pages of 16 KiB, one rail at quarter speed", UnevenEfa, Percent,
        || pages::percent(16 << 10, UNEVEN_MBPS);
    "pages-64k-slow-rail", "Pages of 64 KiB, one rail at quarter speed", UnevenEfa, Percent,
        || pages::percent(64 << 10, UNEVEN_MBPS);
    "page-cpu", "CPU per page", Efa, Nanoseconds,
        pages::cpu_ns;
    "page-over-bare", "CPU per page, over bare libfabric writes", Efa, Times,
        || pages::cost_over_bare_writes(pages::CPU_BATCH, Completion::Default);
    "tcp-page-over-bare", "tcp: CPU per page, over confirmed writes", Tcp, Times,
        || pages::cost_over_bare_writes(1, Completion::Delivered);
    "tcp-page-over-sent", "tcp: CPU per page, over unconfirmed writes", Tcp, Times,
        || pages::cost_over_bare_writes(1, Completion::Default);
};
