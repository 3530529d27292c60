//! Whether the NICs reach GPU memory, and through dmabufs.

use super::harmful::allow_device_rdma;
use super::host::Host;
use super::report::Finding;
use crate::survey::Survey;

const LOAD_MODULES: &str = "sudo modprobe efa_nv_peermem; if that fails, install NVIDIA's open driver, and run AWS's EFA installer again";

pub(super) fn check(host: &Host, survey: &Survey) -> Finding {
    let device = survey.devices().first();
    if let Some(device) = device.filter(|device| device.gpudirect) {
        return Finding::ok(match device.dmabuf {
            true => "GPUDirect RDMA is on, with dmabuf",
            false => {
                "GPUDirect RDMA is on, without dmabuf, which needs Linux 5.12, NVIDIA's open driver, and OFI_NCCL_DISABLE_DMABUF unset"
            }
        });
    }
    if let Some(instance) = &survey.instance_without_gpudirect {
        return Finding::skipped(format!(
            "a {instance} has no GPUDirect RDMA, whatever is installed, so data is copied through host memory"
        ));
    }
    let fix_efa = allow_device_rdma(host).unwrap_or(LOAD_MODULES.into());
    if survey.lacks_gpudirect {
        return Finding::failed(
            "EFA does not reach GPU memory, which this instance type requires",
            fix_efa,
        );
    }
    if host.hardware.gpus == 0 {
        return Finding::skipped(
            "there is no NVIDIA GPU, and multirail reaches no other kind's memory",
        );
    }
    let reason = survey
        .log
        .iter()
        .find(|line| line.starts_with("GPUDirect RDMA is off"));
    let (Some(device), Some(reason)) = (device, reason) else {
        return Finding::skipped("there is no device to ask");
    };
    let message = format!("{reason}; all data would be copied through host memory");
    if reason.contains("for want of CUDA") {
        Finding::failed(
            message,
            "see that nvidia-smi runs here; a container needs docker run --gpus all, or nvidia.com/gpu in Kubernetes",
        )
    } else if device.provider == "efa" {
        Finding::warning(message, fix_efa)
    } else {
        Finding::warning(message, "use NICs that reach GPU memory, such as EFA")
    }
}
