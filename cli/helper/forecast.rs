//! The tuning that a job would get on this host, for `config` and doctor.

use multirail::config::Report;
use multirail::discovery::DeviceSpec;
use multirail::nccl::{LowLatency, Tuning};
use multirail_cli::survey::Forecast;

/// Fails with what would fail the job's `init`.
pub(crate) fn forecast(report: &Report, devices: &[DeviceSpec]) -> Result<Forecast, String> {
    let tuning = Tuning::forecast(report, devices).map_err(|error| error.to_string())?;
    let protocols = match tuning.low_latency {
        _ if devices.is_empty() => {
            "What is done about NCCL_PROTO depends on the NICs, and none starts".into()
        }
        done @ LowLatency::Withheld => format!("{done}. Before NCCL 2.24 it is set to simple"),
        done => done.to_string(),
    };
    Ok(Forecast {
        sources: tuning.to_string(),
        protocols,
        fault: tuning.fault(report),
    })
}
