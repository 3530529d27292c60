//! Queries libfabric for NICs, starting with the most capable kind and falling back to lesser ones.

use multirail_core::rdma::Protocol;
use multirail_fabric::{Nic, Query, find_nics, try_open};

use super::eligibility::{Reason, Refusal, rank, uses_sockets};
use super::error::{DiscoveryError, NoNic};
use super::interfaces::DeadInterface;
use super::{named, selection};
use crate::config::Config;

/// The best provider's NICs. With `has_gpu`, they reach GPU memory if they can.
pub(super) fn best_nics(config: &Config, has_gpu: bool) -> Result<Vec<Nic>, DiscoveryError> {
    let any = Query {
        one_traffic_class: !config.use_low_latency_class,
        ..Query::default()
    };
    let mut refusals = Vec::new();
    // Asking for EFA alone spares the time that other providers take to look for their devices.
    let provider = Some(config.provider.as_deref().unwrap_or("efa"));
    let first = Query { provider, ..any };
    let widest = config.provider.is_none().then_some(any);
    for query in [Some(first), widest].into_iter().flatten() {
        if let Some(nics) = best_of(variants(query, config, has_gpu), config, &mut refusals)? {
            return Ok(nics);
        }
    }
    if !config.interfaces.is_empty() {
        let mut offers = Vec::new();
        for query in variants(widest.unwrap_or(first), config, has_gpu) {
            offers.extend(find_nics(&query)?.iter().map(Nic::description).cloned());
        }
        named::check(&offers, config)?;
    }
    let filter = config.provider.as_ref().or(config.provider_filter.as_ref());
    let dead = match filter.is_some_and(|it| it.eq_ignore_ascii_case("efa")) {
        true => Vec::new(),
        false => DeadInterface::wanted_by(config),
    };
    Err(DiscoveryError::NoNic(NoNic {
        provider: config.provider.clone(),
        protocol: config.protocol,
        refusals,
        dead,
        is_efa_only_by_default: config.instance_defaults.is_some()
            && config.provider.as_deref() == Some("efa"),
    }))
}

/// The variants of `query`, best first. Reaching GPU memory counts for more than the protocol does.
fn variants<'a>(
    query: Query<'a>,
    config: &'a Config,
    has_gpu: bool,
) -> impl Iterator<Item = Query<'a>> {
    let protocols = config
        .protocol
        .as_ref()
        .map_or(Protocol::ALL, std::slice::from_ref);
    let on_gpu = Query {
        gpu_memory: true,
        ..query
    };
    [has_gpu.then_some(on_gpu), Some(query)]
        .into_iter()
        .flatten()
        .flat_map(|query| {
            protocols
                .iter()
                .map(move |&protocol| Query { protocol, ..query })
        })
}

/// The NICs of the best provider that answers any of `queries`. Among equals, the earliest query
/// wins.
fn best_of<'a>(
    queries: impl Iterator<Item = Query<'a>>,
    config: &Config,
    refusals: &mut Vec<Refusal>,
) -> Result<Option<Vec<Nic>>, DiscoveryError> {
    let mut best: Option<Vec<Nic>> = None;
    for query in queries {
        let mut nics = match selection::select(find_nics(&query)?, config) {
            Ok(nics) => nics,
            Err(refused) => {
                refused
                    .into_iter()
                    .for_each(|refusal| refusal.add_to(refusals));
                continue;
            }
        };
        let first = nics[0].description().clone();
        if best
            .as_ref()
            .is_some_and(|best| rank(best[0].description()) <= rank(&first))
        {
            continue;
        }
        match try_open(&mut nics) {
            Ok(()) if !uses_sockets(&first) => return Ok(Some(nics)),
            Ok(()) => best = Some(nics),
            Err(error) if error.code == libc::EOPNOTSUPP => {
                let refusal = Refusal::new(&first, Reason::Unfit(error));
                log::info!("For {}, {refusal}", first.protocol);
                refusal.add_to(refusals);
            }
            // Do not fall back: this rank could end up on another provider than its peers.
            Err(cause) => {
                return Err(DiscoveryError::Probe {
                    name: first.domain,
                    cause,
                });
            }
        }
    }
    Ok(best)
}
