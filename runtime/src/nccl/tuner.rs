//! The tuner that NCCL gets for a communicator.
//!
//! # The first collective
//!
//! NCCL connects an algorithm when it is first chosen. Ranks that choose different ones wait for each
//! other in NCCL's bootstrap, so no connection is made that could compare their sources. Hence no
//! source has a say in a communicator's first collective across nodes.
//!
//! This is counted in NCCL's calls, which are the same on every rank. It cannot wait for a connection
//! to open, since some ranks have none, and the others would see theirs at different calls.

use std::cell::Cell;

use super::failure::Result;
use super::plugin::Plugin;
use super::protocols::Protocols;
use super::tuner_lookup::Lookup;
use crate::config::Report;
use crate::environment;
use crate::tuning::{
    Algorithm, Cells, Choice, ChunkQuestion, Collective, Decision, Model, Protocol, Question,
    Shape, Sources, Tuner,
};

/// One communicator's tuner.
pub struct CommTuner {
    tuner: Tuner,
    /// Whether the next collective is the one whose connections compare the ranks' sources.
    is_first: Cell<bool>,
    /// For v2, the cells that NCCL is known to allow, by collective.
    allowed: [Cells; Collective::ALL.len()],
}

impl CommTuner {
    /// Returns `None` if the user wants no tuner, which NCCL itself heeds only from 2.28.
    pub fn new(shape: Shape, model: &mut Model) -> Result<Option<Self>> {
        // NCCL loads this tuner even if our `init` has failed, or another net plugin is in use.
        let plugin = Plugin::current().ok();
        let tuning = plugin.as_ref().map(|plugin| &plugin.tuning);
        let loaded;
        let sources = match tuning.and_then(|tuning| tuning.sources.as_ref()) {
            Some(sources) => sources,
            None => {
                let report = Report::from_env();
                if Lookup::new(&report, None) == Lookup::Off {
                    return Ok(None);
                }
                loaded = Sources::load(&report)?;
                log::info!("Tuning: {loaded}");
                &loaded
            }
        };
        let carries_ll = tuning.is_none_or(|tuning| tuning.carries_ll());
        Ok(Some(Self {
            tuner: sources.tuner(shape, carries_ll, model)?,
            is_first: Cell::new(plugin.is_some() && shape.nodes > 1),
            allowed: Collective::ALL.map(|it| known_to_be_allowed(it, shape, sources)),
        }))
    }

    /// From v3 on, where NCCL shows its `costs`. The `question` is `None` for a collective that is newer than we are.
    #[inline]
    pub fn decide(&self, question: Option<Question>, costs: &[f32]) -> Decision {
        match (self.is_first.take(), question) {
            (false, Some(question)) => self.tuner.decide(question, costs),
            _ => self.tuner.withhold(costs),
        }
    }

    /// The chunk size to use in place of NCCL's `proposed` one.
    pub fn chunk_bytes(&self, question: ChunkQuestion, proposed: usize) -> usize {
        self.tuner.chunk_bytes(question, proposed)
    }

    /// For v2, where NCCL shows no costs, and runs whatever it is told to. It has connected already.
    pub fn choose_blindly(&self, question: Question, has_nvls: bool) -> Option<Choice> {
        let cells = self.allowed[question.collective as usize].iter();
        let needs_nvls = |algorithm| matches!(algorithm, Algorithm::Nvls | Algorithm::NvlsTree);
        let allowed: Cells = cells.filter(|it| has_nvls || !needs_nvls(it.0)).collect();
        let (_, choice) = self.tuner.decide(question, &allowed.to_costs()).choice?;
        Some(choice)
    }
}

fn known_to_be_allowed(collective: Collective, shape: Shape, sources: &Sources) -> Cells {
    if environment::get("NCCL_ALGO").is_some() {
        return Cells::default();
    }
    let protocols = Protocols::from_env();
    // By default NCCL allows LL128 only on some hardware, which includes all that AWS's tuner knows.
    let has_ll128 = sources.aws.is_ok() || !protocols.is_default_for(collective);
    let is_allowed = |&(algorithm, protocol): &(Algorithm, Protocol)| {
        algorithm != Algorithm::Pat
            && protocols.allows(collective, protocol)
            && (has_ll128 || protocol != Protocol::Ll128)
    };
    Cells::of(collective, shape)
        .iter()
        .filter(is_allowed)
        .collect()
}
