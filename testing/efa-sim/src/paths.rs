//! The cuts that are in force at a host: those of its settings, and those of the control files.
//!
//! A host counts its own packets. It publishes which cuts are dead in a file, so that others can
//! tell without asking it, since it may be stopped or gone.

use std::collections::HashMap;
use std::path::PathBuf;
use std::{fs, mem};

use crate::cuts::{Cut, Direction, Outage};
use crate::hosts::{self, Host};
use crate::settings::Settings;
use crate::wire::Header;

/// The cuts at this host.
#[derive(Debug)]
pub(crate) struct Paths {
    settings: &'static Settings,
    host: Host,
    fixed: Vec<Cut>,
    controlled: Vec<Cut>,
    published: [String; 2],
}

impl Paths {
    pub(crate) fn new(settings: &'static Settings, host: Host) -> Self {
        let mut paths = Self {
            settings,
            host,
            fixed: settings.cuts.0.clone(),
            controlled: Vec::new(),
            published: Default::default(),
        };
        paths.refresh();
        paths
    }

    /// Reads the control files again. A cut that is still there keeps its count.
    pub(crate) fn refresh(&mut self) {
        let earlier = mem::take(&mut self.controlled);
        let keep =
            |cut: Cut| (earlier.iter().find(|it| it.text == cut.text).cloned()).unwrap_or(cut);
        self.controlled = controlled(self.settings, self.host).map(keep).collect();
        self.publish();
    }

    /// Counts a packet at each cut, and says how it is lost, if it is.
    pub(crate) fn cross(&mut self, packet: &Header, direction: Direction) -> Option<Outage> {
        let cuts = self.fixed.iter_mut().chain(&mut self.controlled);
        let outage = cuts
            .map(|cut| cut.cross(packet, direction))
            .fold(None, Option::or);
        self.publish();
        outage
    }

    /// The NICs that cannot even reach themselves.
    pub(crate) fn dead_nics(&self) -> impl Iterator<Item = usize> {
        (self.fixed.iter().chain(&self.controlled)).filter_map(Cut::dead_nic)
    }

    fn publish(&mut self) {
        let dead = [&self.fixed, &self.controlled].map(|cuts| {
            let dead = cuts.iter().filter(|cut| cut.is_dead());
            dead.map(|cut| &*cut.text).collect::<Vec<_>>().join(",")
        });
        if dead != self.published {
            let path = dead_cuts_path(self.settings, self.host);
            let draft = path.with_extension("draft");
            // A failure means that the folder is gone, and with it the processes that would read
            // the file.
            _ = fs::write(&draft, dead.join("\n")).and_then(|()| fs::rename(draft, path));
            self.published = dead;
        }
    }
}

/// A snapshot of which paths between any hosts are dead. It counts no packets.
#[derive(Debug)]
pub(crate) struct PathSnapshot {
    settings: &'static Settings,
    dead: HashMap<Host, Vec<Cut>>,
}

impl PathSnapshot {
    pub(crate) fn new(settings: &'static Settings) -> Self {
        let dead = HashMap::new();
        Self { settings, dead }
    }

    /// How a packet would be lost now, if it would.
    pub(crate) fn outage(&mut self, packet: &Header) -> Option<Outage> {
        let ends = [
            (packet.to.host, Direction::In),
            (packet.from.host, Direction::Out),
        ];
        ends.into_iter().find_map(|(host, direction)| {
            let cuts = (self.dead.entry(host)).or_insert_with(|| dead_cuts(self.settings, host));
            let cut = cuts.iter().find(|cut| cut.covers(packet, direction));
            cut.map(|cut| cut.outage)
        })
    }

    pub(crate) fn is_silent(&mut self, packet: &Header) -> bool {
        self.outage(packet).is_some_and(|outage| outage.is_silent)
    }
}

fn dead_cuts_path(settings: &Settings, host: Host) -> PathBuf {
    settings.folder.join(format!("{host:016x}.dead"))
}

fn dead_cuts(settings: &Settings, host: Host) -> Vec<Cut> {
    let published = fs::read_to_string(dead_cuts_path(settings, host)).unwrap_or_default();
    let (fixed, counted) = published.split_once('\n').unwrap_or_default();
    let is_dead = |cut: &Cut| !cut.is_counted() || counted.split(',').any(|it| it == cut.text);
    let controlled = controlled(settings, host).filter(is_dead);
    parse(fixed).into_iter().chain(controlled).collect()
}

fn controlled(settings: &Settings, host: Host) -> impl Iterator<Item = Cut> {
    let names = ["cuts".into(), format!("cuts-{}", hosts::process(host))];
    let read = |name| fs::read_to_string(settings.folder.join(name)).unwrap_or_default();
    names.into_iter().flat_map(move |name| parse(&read(name)))
}

/// A malformed cut ends the process, since otherwise a test would pass with nothing cut.
fn parse(list: &str) -> Vec<Cut> {
    let texts = list.split(',').flat_map(str::split_whitespace);
    let parse = |text: &str| (text.parse()).unwrap_or_else(|()| panic!("a cut cannot be {text:?}"));
    texts.map(parse).collect()
}
