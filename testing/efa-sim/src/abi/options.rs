//! `fi_getopt` and `fi_setopt`, whose answers differ by fabric and release.

use std::ffi::{c_int, c_void};

use libfabric_sys::bindgen as sys;
use zerocopy::{FromBytes, IntoBytes};

use super::{device, give, id_of, items, settings, status};
use crate::device::{Options, Result, Sizes, ensure};
use crate::settings::{Fabric, Flaw, GpuAccess, Release, Settings};

const CUDA_API_PERMITTED: c_int = sys::FI_OPT_CUDA_API_PERMITTED as c_int;
const SHARED_MEMORY_PERMITTED: c_int = sys::FI_OPT_SHARED_MEMORY_PERMITTED as c_int;
/// These two options are newer than the oldest headers that this builds with.
const HOMOGENEOUS_PEERS: c_int = WRITE_ORDER + 1;
const USE_UNSOLICITED_WRITE_RECV: c_int = WRITE_ORDER + 2;
const MESSAGE_ORDER: c_int = sys::FI_OPT_EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES;
const WRITE_ORDER: c_int = sys::FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES;

/// The size that an option names, if this fabric and release have it.
fn size(sizes: &mut Sizes, option: c_int, fabric: Fabric, release: Release) -> Option<&mut usize> {
    let (is_new, has_tags) = (release != Release::V1_22, fabric == Fabric::Efa);
    match option as u32 {
        sys::FI_OPT_MAX_MSG_SIZE => Some(&mut sizes.message_bytes),
        sys::FI_OPT_MAX_RMA_SIZE => Some(&mut sizes.rma_bytes),
        sys::FI_OPT_INJECT_MSG_SIZE => Some(&mut sizes.inject_message_bytes),
        sys::FI_OPT_INJECT_RMA_SIZE if is_new => Some(&mut sizes.inject_rma_bytes),
        sys::FI_OPT_MAX_TAGGED_SIZE if is_new && has_tags => Some(&mut sizes.tagged_bytes),
        sys::FI_OPT_INJECT_TAGGED_SIZE if is_new && has_tags => {
            Some(&mut sizes.inject_tagged_bytes)
        }
        _ => None,
    }
}

pub(super) unsafe extern "C" fn get(
    endpoint: *mut sys::fid,
    level: c_int,
    option: c_int,
    destination: *mut c_void,
    len: *mut usize,
) -> c_int {
    // SAFETY: invariants 1 and 2.
    status(|| unsafe {
        ensure(level == sys::FI_OPT_ENDPOINT as c_int, sys::FI_ENOPROTOOPT)?;
        let options = device().options(id_of::<sys::fid_ep>(endpoint.cast()));
        give(&value_of(options, option, settings()?)?, destination, len)
    })
}

fn value_of(mut options: Options, option: c_int, settings: &Settings) -> Result<Vec<u8>> {
    if let Some(bytes) = size(&mut options.sizes, option, options.fabric, settings.release) {
        return Ok(bytes.as_bytes().into());
    }
    let is_old = settings.release == Release::V1_22;
    let flag = match option {
        sys::FI_OPT_EFA_RNR_RETRY => return Ok(options.not_ready_retries.as_bytes().into()),
        sys::FI_OPT_EFA_EMULATED_READ => Flaw::EmulatedRead.is_on(),
        sys::FI_OPT_EFA_EMULATED_WRITE => !settings.profile.has_rdma_write,
        sys::FI_OPT_EFA_USE_DEVICE_RDMA if is_old => true,
        MESSAGE_ORDER if is_old => options.message_order,
        WRITE_ORDER if is_old => options.write_order,
        _ => return Err(sys::FI_ENOPROTOOPT),
    };
    Ok(vec![flag.into()])
}

pub(super) unsafe extern "C" fn set(
    endpoint: *mut sys::fid,
    level: c_int,
    option: c_int,
    value: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: invariants 1 and 2.
    status(|| unsafe {
        ensure(level == sys::FI_OPT_ENDPOINT as c_int, sys::FI_ENOPROTOOPT)?;
        let mut device = device();
        let options = device.options_to_set(id_of::<sys::fid_ep>(endpoint.cast()))?;
        change(options, option, items(value.cast(), len), settings()?)
    })
}

fn change(options: &mut Options, option: c_int, value: &[u8], settings: &Settings) -> Result<()> {
    let (fabric, release) = (options.fabric, settings.release);
    let (is_direct, is_new) = (fabric == Fabric::Direct, release != Release::V1_22);
    let number = usize::read_from_bytes(value).map_err(|_| sys::FI_EINVAL);
    let flag = (u8::read_from_bytes(value).map(|it| it != 0)).map_err(|_| sys::FI_EINVAL);
    let require = |is_possible| ensure(is_possible || !flag?, sys::FI_EOPNOTSUPP).and(flag);
    let grants_order = settings.profile.grants_block_order;
    if let Some(bytes) = size(&mut options.sizes, option, fabric, release) {
        let most = size(&mut Sizes::of(fabric), option, fabric, release).copied();
        ensure(Some(number?) <= most, sys::FI_EINVAL)?;
        *bytes = number?;
        return Ok(());
    }
    match option {
        // `efa-direct` uses neither, so it accepts any answer.
        CUDA_API_PERMITTED | SHARED_MEMORY_PERMITTED if is_direct => {}
        CUDA_API_PERMITTED => {
            ensure(settings.gpu.access != GpuAccess::None, sys::FI_EINVAL)?;
            ensure(flag? || settings.gpu.access.is_direct(), sys::FI_EOPNOTSUPP)?;
            options.cuda_api_permitted = flag?;
        }
        SHARED_MEMORY_PERMITTED => options.shared_memory_permitted = flag?,
        sys::FI_OPT_EFA_RNR_RETRY => options.not_ready_retries = number?,
        // Turning device RDMA off is not simulated.
        sys::FI_OPT_EFA_USE_DEVICE_RDMA => ensure(flag?, sys::FI_EOPNOTSUPP)?,
        WRITE_ORDER => options.write_order = require(grants_order)?,
        MESSAGE_ORDER if is_new && !is_direct => return flag.and(Err(sys::FI_EOPNOTSUPP)),
        MESSAGE_ORDER => options.message_order = require(grants_order)?,
        HOMOGENEOUS_PEERS if release >= Release::V2_4 => options.homogeneous_peers = flag?,
        USE_UNSOLICITED_WRITE_RECV if release >= Release::V2_4 => {
            let has_receives = !is_direct || options.mode & sys::FI_RX_CQ_DATA != 0;
            ensure(flag? || has_receives, sys::FI_EOPNOTSUPP)?;
            options.unsolicited_writes = flag? && settings.unsolicited_writes;
        }
        _ => return Err(sys::FI_ENOPROTOOPT),
    }
    Ok(())
}
