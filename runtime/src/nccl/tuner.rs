//! The tuner that NCCL gets for a communicator.

use super::failure::Result;
use super::plugin::Plugin;
use super::protocols::Protocols;
use super::tuner_lookup::Lookup;
use crate::config::Report;
use crate::environment;
use crate::tuning::{
    Algorithm, Cells, Choice, Collective, Model, Protocol, Question, Shape, Sources, Tuner,
};

/// One communicator's tuner.
pub struct CommTuner {
    /// Answers from v3 on, where NCCL shows its costs.
    pub tuner: Tuner,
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
            allowed: Collective::ALL.map(|it| known_to_be_allowed(it, shape, sources)),
        }))
    }

    /// For v2, where NCCL shows no costs, and runs whatever it is told to.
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
