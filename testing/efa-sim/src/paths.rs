//! The cuts that are in force at a host: those of its settings, and those of the control files.
//!
//! A host counts its own packets. It posts which cuts are dead in a file, so that others can tell
//! without asking it, since it may be stopped or gone.

use std::collections::HashMap;
use std::path::PathBuf;
use std::{fs, mem};

use crate::cuts::{Cut, Fate, Way};
use crate::hosts::{self, Host};
use crate::settings::Settings;
use crate::wire::Header;

/// This host's.
#[derive(Debug)]
pub(crate) struct Paths {
    settings: &'static Settings,
    host: Host,
    fixed: Vec<Cut>,
    controlled: Vec<Cut>,
    posted: [String; 2],
}

impl Paths {
    pub(crate) fn new(settings: &'static Settings, host: Host) -> Self {
        let mut paths = Self {
            settings,
            host,
            fixed: settings.cuts.0.clone(),
            controlled: Vec::new(),
            posted: Default::default(),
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
        self.post();
    }

    /// Counts a packet at each cut, and says how it is lost, if it is.
    pub(crate) fn cross(&mut self, packet: &Header, way: Way) -> Option<Fate> {
        let cuts = self.fixed.iter_mut().chain(&mut self.controlled);
        let fate = cuts
            .map(|cut| cut.cross(packet, way))
            .fold(None, Option::or);
        self.post();
        fate
    }

    /// The NICs that cannot even reach themselves.
    pub(crate) fn dead_nics(&self) -> impl Iterator<Item = usize> {
        (self.fixed.iter().chain(&self.controlled)).filter_map(Cut::dead_nic)
    }

    fn post(&mut self) {
        let dead = [&self.fixed, &self.controlled].map(|cuts| {
            let dead = cuts.iter().filter(|cut| cut.is_dead());
            dead.map(|cut| &*cut.text).collect::<Vec<_>>().join(",")
        });
        if dead != self.posted {
            let path = notice_path(self.settings, self.host);
            let draft = path.with_extension("draft");
            // If the folder has gone, so have those who would look.
            _ = fs::write(&draft, dead.join("\n")).and_then(|()| fs::rename(draft, path));
            self.posted = dead;
        }
    }
}

/// One look at the paths between any hosts. It counts no packets.
#[derive(Debug)]
pub(crate) struct Survey {
    settings: &'static Settings,
    dead: HashMap<Host, Vec<Cut>>,
}

impl Survey {
    pub(crate) fn new(settings: &'static Settings) -> Self {
        let dead = HashMap::new();
        Self { settings, dead }
    }

    /// How a packet would be lost now, if it would.
    pub(crate) fn fate(&mut self, packet: &Header) -> Option<Fate> {
        let ends = [(packet.to.host, Way::In), (packet.from.host, Way::Out)];
        ends.into_iter().find_map(|(host, way)| {
            let cuts = (self.dead.entry(host)).or_insert_with(|| dead_cuts(self.settings, host));
            let cut = cuts.iter().find(|cut| cut.covers(packet, way));
            cut.map(|cut| cut.fate)
        })
    }

    pub(crate) fn is_silent(&mut self, packet: &Header) -> bool {
        self.fate(packet).is_some_and(|fate| fate.is_silent)
    }
}

fn notice_path(settings: &Settings, host: Host) -> PathBuf {
    settings.folder.join(format!("{host:016x}.dead"))
}

fn dead_cuts(settings: &Settings, host: Host) -> Vec<Cut> {
    let notice = fs::read_to_string(notice_path(settings, host)).unwrap_or_default();
    let (fixed, counted) = notice.split_once('\n').unwrap_or_default();
    let is_dead = |cut: &Cut| !cut.is_counted() || counted.split(',').any(|it| it == cut.text);
    let controlled = controlled(settings, host).filter(is_dead);
    parse(fixed).into_iter().chain(controlled).collect()
}

fn controlled(settings: &Settings, host: Host) -> impl Iterator<Item = Cut> {
    let names = ["cuts".into(), format!("cuts-{}", hosts::process(host))];
    let read = |name| fs::read_to_string(settings.folder.join(name)).unwrap_or_default();
    names.into_iter().flat_map(move |name| parse(&read(name)))
}

/// A mistake ends the process, or a test would pass with nothing cut.
fn parse(list: &str) -> Vec<Cut> {
    let texts = list.split(',').flat_map(str::split_whitespace);
    let parse = |text: &str| (text.parse()).unwrap_or_else(|()| panic!("a cut cannot be {text:?}"));
    texts.map(parse).collect()
}
