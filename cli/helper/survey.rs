//! Looks at this host as the plugin would, and tells the command.

use std::collections::BTreeSet;
use std::mem;
use std::sync::{Mutex, PoisonError, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow};
use multirail::config::{Config, Note, Protocol, Report};
use multirail::discovery::{DeviceSpec, DiscoveryError, Interface, Inventory, NoFailover};
use multirail::nccl::rma::{Unsupported, check_support};
use multirail_cli::child::publish;
use multirail_cli::survey::{Device, Fault, Libfabric, NoOneSided, Survey};
use multirail_fabric::{Query, find_nics};

use crate::forecast::forecast;
use crate::loopback;

static LOG: Log = Log(Mutex::new(Vec::new()));

struct Log(Mutex<Vec<String>>);

impl log::Log for Log {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        let mut lines = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        lines.push(record.args().to_string());
    }

    fn flush(&self) {}
}

pub(crate) fn run(loopback_time: Option<Duration>) -> Result<()> {
    log::set_logger(&LOG).map_err(|error| anyhow!("{error}"))?;
    log::set_max_level(log::LevelFilter::Info);

    let report = Report::from_env();
    let errors = report.variables.iter().filter_map(|it| it.error.as_ref());
    let misspellings = report
        .notes
        .iter()
        .filter(|it| matches!(it, Note::Misspelt { .. }));
    let mut survey = Survey {
        libfabric: Libfabric::of_this_process(),
        bad_values: errors.map(ToString::to_string).collect(),
        misspellings: misspellings.map(ToString::to_string).collect(),
        unread: BTreeSet::from_iter(report.notes.iter().filter_map(|it| match it {
            Note::Misspelt { name, .. } | Note::Unknown { name } => Some(name.clone()),
            _ => None,
        })),
        expected_nics: report
            .instance
            .clone()
            .and_then(|it| it.instance_type.zip(it.efa_nics)),
        instance_without_gpudirect: (report.instance.clone())
            .filter(|it| it.lacks_gpudirect)
            .and_then(|it| it.instance_type),
        interfaces: Interface::all().into_iter().map(with_fault).collect(),
        ..Survey::default()
    };
    publish(&survey)?;
    list_offers(&mut survey);
    publish(&survey)?;
    let Ok(config) = report.config() else {
        return Ok(());
    };

    let inventory = Inventory::discover(&config);
    let shortfalls = inventory.iter().flat_map(|it| &it.shortfalls);
    survey.shortfalls = Vec::from_iter(shortfalls.map(|it| Fault {
        cause: it.to_string(),
        fix: it.fix(),
    }));
    let devices = inventory.map(|it| it.devices);
    survey.lacks_gpudirect = matches!(devices, Err(DiscoveryError::NoGpuDirect));
    let lack = devices.as_ref().ok().and_then(|it| check_support(it).err());
    survey.no_one_sided = lack.map(|lack| NoOneSided {
        reason: lack.to_string(),
        is_gdrcopy: matches!(lack, Unsupported::GdrCopy(_)),
    });
    survey.devices = Some(match &devices {
        Ok(devices) => Ok(devices.iter().map(|it| describe(it, &config)).collect()),
        Err(error) => Err(error.to_string()),
    });
    survey.log = mem::take(&mut LOG.0.lock().unwrap_or_else(PoisonError::into_inner));
    publish(&survey)?;
    survey.tuning = Some(forecast(&report, &devices.unwrap_or_default()));
    publish(&survey)?;
    loopback_time.map_or(Ok(()), |time| try_rails(survey, &config, time))
}

/// Errors are ignored here, since discovery meets them again and reports them.
fn list_offers(survey: &mut Survey) {
    for &protocol in Protocol::ALL {
        let query = Query {
            protocol,
            ..Query::default()
        };
        for nic in find_nics(&query).unwrap_or_default() {
            let nic = nic.description();
            // A layer such as `ofi_rxm` follows the provider that it runs on.
            survey
                .providers
                .extend(nic.provider.split(';').next().map(String::from));
            let address = nic.pci.filter(|_| nic.is_efa());
            survey
                .efa_nics
                .extend(address.map(|address| address.to_string()));
        }
    }
}

fn with_fault(interface: Interface) -> (String, Option<Fault>) {
    let fault = interface.fault().map(|it| Fault {
        cause: it.to_string(),
        fix: it.fix(),
    });
    (interface.name, fault)
}

fn describe(device: &DeviceSpec, config: &Config) -> Device {
    let nics = device.rails.iter().map(|nic| nic.description());
    let first = device.rails[0].description();
    let mut rails =
        Vec::from_iter(nics.map(|nic| nic.device.as_ref().unwrap_or(&nic.domain).clone()));
    // A test of each rail must blame a dead interface, and not the one that stands in for it.
    for dead in Interface::all().iter().filter_map(Interface::fault) {
        let named = rails.iter_mut().zip(config.interfaces.iter().cycle());
        for (rail, name) in named.filter(|(_, name)| **name == dead.name) {
            rail.clone_from(name);
        }
    }
    Device {
        rails,
        nearest_gpu: device.nearest_gpu.map(|gpu| gpu.to_string()),
        provider: first.provider.clone(),
        fabric: first.fabric.clone(),
        protocol: device.protocol.to_string(),
        gpudirect: device.gpu.is_some(),
        dmabuf: device.gpu.is_some_and(|gpu| gpu.dmabuf),
        failover: device.failover.map_err(|why| why.to_string()),
        lacks_fence: device.failover == Err(NoFailover::NoFence),
    }
}

/// Tries all rails at once, so that the timeouts of dead rails overlap.
fn try_rails(mut survey: Survey, config: &Config, time: Duration) -> Result<()> {
    let (report, outcomes) = mpsc::channel();
    for nic in survey.nics().into_iter().cloned() {
        let (report, config) = (report.clone(), config.clone());
        thread::Builder::new().spawn(move || {
            let outcome = loopback::transfer(config, &nic, time);
            let _ = report.send((nic, outcome.map_err(|error| format!("{error:#}"))));
        })?;
    }
    drop(report);
    for (nic, outcome) in outcomes {
        survey.loopbacks.insert(nic, outcome);
        publish(&survey)?;
    }
    Ok(())
}
