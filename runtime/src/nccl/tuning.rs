//! How a process is tuned: by which tuner, from which sources, and with which protocols.

use std::fmt;

use super::low_latency::LowLatency;
use super::protocols::Protocols;
use super::tuner_lookup::{Doubt, Lookup};
use crate::config::Report;
use crate::discovery::DeviceSpec;
use crate::tuning::{
    Algorithm, Cells, Decision, Model, NoAwsTuner, Protocol, Question, Shape, Sources, TableError,
};

/// The tuning that a job gets on this host. It displays as its sources, in their order.
#[derive(Debug)]
pub struct Tuning {
    /// The tuner that NCCL loads.
    pub lookup: Lookup,
    /// The sources, if that tuner is ours.
    pub sources: Option<Sources>,
    /// What is done about `NCCL_PROTO`.
    pub low_latency: LowLatency,
    /// What the user's own variables allow.
    users: Protocols,
}

impl Tuning {
    /// For a job with the variables in `report` and these `devices`, under NCCL 2.24 or later.
    pub fn forecast(report: &Report, devices: &[DeviceSpec]) -> Result<Self, TableError> {
        let lookup = Lookup::new(report, None);
        let doubt = lookup.doubt_from_variables(report);
        Self::new(report, devices, lookup, doubt)
    }

    pub(super) fn new(
        report: &Report,
        devices: &[DeviceSpec],
        lookup: Lookup,
        doubt: Option<Doubt>,
    ) -> Result<Self, TableError> {
        let users =
            Protocols::read(|name| report.given(name).map(|it| it.to_string_lossy().into()));
        let carries_ll = devices.iter().all(|device| device.carries_ll);
        Ok(Self {
            sources: (lookup == Lookup::Ours)
                .then(|| Sources::load(report))
                .transpose()?,
            low_latency: LowLatency::new(carries_ll, users, doubt),
            lookup,
            users,
        })
    }

    /// Whether every NIC keeps the order that LL and LL128 need.
    pub fn carries_ll(&self) -> bool {
        self.low_latency == LowLatency::Ordered
    }

    /// What would be chosen, and by which source, if NCCL offered the `algorithms` and every protocol
    /// that `NCCL_PROTO` allows.
    pub fn explain(
        &self,
        shape: Shape,
        question: Question,
        algorithms: &[Algorithm],
    ) -> Result<Decision, NoAwsTuner> {
        let Some(sources) = &self.sources else {
            return Ok(Decision::default());
        };
        let is_allowed = |&(algorithm, protocol): &(Algorithm, Protocol)| {
            algorithms.contains(&algorithm)
                && self.users.allows(question.collective, protocol)
                && (protocol == Protocol::Simple
                    || !matches!(self.low_latency, LowLatency::SetToSimple(_)))
        };
        let allowed: Cells = Cells::of(question.collective, shape)
            .iter()
            .filter(is_allowed)
            .collect();
        let tuner = sources.tuner(shape, self.carries_ll(), &mut Model::default())?;
        Ok(tuner.decide(question, &allowed.to_costs()))
    }

    /// What deserves a warning.
    pub fn fault(&self, report: &Report) -> Option<String> {
        match (&self.sources, &report.valid_settings().tuning_table) {
            (None, Some(path)) => Some(format!(
                "MULTIRAIL_TUNING={path:?} has no effect, as this job is tuned by {}",
                self.lookup
            )),
            (Some(Sources { aws: Err(why), .. }), _) if why.is_fault() => {
                Some(format!("This job goes without AWS's tuner, as {why}"))
            }
            (
                Some(Sources {
                    table: Some((path, table)),
                    ..
                }),
                _,
            ) if table.rows().len() == 0 => Some(format!("The tuning table {path:?} has no rows")),
            _ => None,
        }
    }
}

impl fmt::Display for Tuning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.sources {
            Some(sources) => sources.fmt(f),
            None => self.lookup.fmt(f),
        }
    }
}
