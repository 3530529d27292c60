//! What is measured, and what multirail aims for.

use anyhow::{Context, Result};

use self::Target::{AtLeast, AtMost};
use self::Unit::{BytesPerSecond, Kib, Nanoseconds, PerSecond, Percent, Times};
use crate::calls::LoadedPlugin;
use crate::fabric::Fabric::{self, Efa, EfaSendRecv, Tcp};
use crate::measure::{cpu_ns, scaling, setup, tcp};
use crate::stream::Shape;
use crate::workload::Workload;

#[derive(Debug)]
pub(crate) struct Figure {
    pub(crate) name: &'static str,
    pub(crate) title: &'static str,
    pub(crate) fabric: Fabric,
    pub(crate) unit: Unit,
    pub(crate) target: Target,
    pub(crate) measure: fn(LoadedPlugin) -> Result<f64>,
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
    /// Whether such a figure is a ratio already, and so is judged without another plugin.
    pub(crate) fn is_relative(self) -> bool {
        matches!(self, Percent | Times)
    }
}

/// A bound on the ratio to the other plugin, or on the figure itself if that is relative.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Target {
    AtMost(f64),
    AtLeast(f64),
}

impl Target {
    pub(crate) fn is_met_by(self, value: f64) -> bool {
        match self {
            AtMost(bound) => value <= bound,
            AtLeast(bound) => value >= bound,
        }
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
    ($($name:literal, $title:literal, $fabric:expr, $unit:expr, $target:expr, $measure:expr;)*) => {
        &[$(Figure {
            name: $name,
            title: $title,
            fabric: $fabric,
            unit: $unit,
            target: $target,
            measure: $measure,
        }),*]
    };
}

pub(crate) static FIGURES: &[Figure] = figures! {
    "small", "CPU per 8 B message", Efa, Nanoseconds, AtMost(0.5),
        |plugin| cpu_ns(plugin, Workload::Small);
    "send-first", "CPU per 8 B message, send posted first", Efa, Nanoseconds, AtMost(0.5),
        |plugin| cpu_ns(plugin, Workload::SendFirst);
    "window", "CPU per 8 B message, 8 in flight", Efa, Nanoseconds, AtMost(0.5),
        |plugin| cpu_ns(plugin, Workload::Window);
    "large", "CPU per 512 KiB message, 8 in flight", Efa, Nanoseconds, AtMost(0.4),
        |plugin| cpu_ns(plugin, Workload::Large);
    "test", "test of a waiting request", Efa, Nanoseconds, AtMost(0.6),
        |plugin| cpu_ns(plugin, Workload::Test);
    "sendrecv", "CPU per 8 B message, SENDRECV", EfaSendRecv, Nanoseconds, AtMost(0.8),
        |plugin| cpu_ns(plugin, Workload::Sendrecv);
    "hit", "regMr hit and deregMr, 16 regions", Efa, Nanoseconds, AtMost(1.0),
        |plugin| cpu_ns(plugin, Workload::Hit);
    "hit-among-many", "regMr hit and deregMr, 10,000 regions", Efa, Nanoseconds, AtMost(0.02),
        |plugin| cpu_ns(plugin, Workload::HitAmongMany);
    "miss", "regMr miss, up to 10,000 regions", Efa, Nanoseconds, AtMost(0.1),
        setup::miss_ns;
    "connect", "Time to connect", Efa, Nanoseconds, AtMost(0.1),
        setup::connect_ns;
    "memory", "Memory per connection, both ends", Efa, Kib, AtMost(0.1),
        setup::connection_kib;
    "tcp-latency", "tcp: 8 B, one way", Tcp, Nanoseconds, AtMost(1.0),
        tcp::latency_ns;
    "tcp-rate", "tcp: 8 B, 8 in flight", Tcp, PerSecond, AtLeast(1.0),
        |plugin| tcp::messages_per_second(plugin, Shape::WINDOW);
    "tcp-bandwidth", "tcp: 512 KiB, 8 in flight", Tcp, BytesPerSecond, AtLeast(1.0),
        |plugin| Ok(tcp::messages_per_second(plugin, Shape::LARGE)? * Shape::LARGE.bytes as f64);
    "churn", "Rate while a thread connects and registers", Efa, Percent, AtLeast(90.0),
        scaling::churn_percent;
    "open-1000", "CPU per message, 1,000 connections open", Efa, Times, AtMost(1.5),
        |plugin| scaling::cost_among_connections(plugin, 1000, 1);
    "open-10000", "CPU per message, 10,000 connections open", Efa, Times, AtMost(1.5),
        |plugin| scaling::cost_among_connections(plugin, 10_000, 1);
    "active-64", "CPU per message, 64 of 10,000 active", Efa, Times, AtMost(1.5),
        |plugin| scaling::cost_among_connections(plugin, 10_000, 64);
    "two-threads", "Rate of two engines on two threads", Efa, Times, AtLeast(1.8),
        scaling::two_threads;
    "idle", "An idle process's share of a core", Efa, Percent, AtMost(0.5),
        setup::idle_percent;
};
