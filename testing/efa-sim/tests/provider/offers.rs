//! What is on offer: fabrics, profiles and options.

use std::ffi::CStr;

use libfabric_sys::bindgen as sys;

use crate::client::{Node, offer, offers};
use crate::process::{EFA, OLD, Settings, passes};

const BOTH: (&str, &str) = ("FABRIC", "both");
const CUDA_API_PERMITTED: i32 = sys::FI_OPT_CUDA_API_PERMITTED as i32;
const MESSAGE_ORDER: i32 = sys::FI_OPT_EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES;
const WRITE_ORDER: i32 = sys::FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES;
pub(crate) const HOMOGENEOUS_PEERS: i32 = WRITE_ORDER + 1;
pub(crate) const USE_UNSOLICITED_WRITE_RECV: i32 = WRITE_ORDER + 2;

#[test]
fn an_offer_has_the_threading_model_that_was_asked_for() {
    passes(&[], || {
        // SAFETY: hints and offers have all their attributes.
        let granted = |asked| unsafe {
            let info = offer(|hints| (*hints.domain_attr).threading = asked).unwrap();
            (*(*info).domain_attr).threading
        };
        let completion = sys::fi_threading_FI_THREAD_COMPLETION;
        assert_eq!(granted(completion), completion);
        assert_eq!(
            granted(sys::fi_threading_FI_THREAD_UNSPEC),
            sys::fi_threading_FI_THREAD_SAFE
        );
    });
}

#[test]
fn unmet_hints_find_nothing() {
    passes(&[], || {
        assert!(offer(|_| {}).is_ok());
        let changes: [fn(&mut sys::fi_info); 4] = [
            |hints| hints.caps |= u64::from(sys::FI_TAGGED),
            |hints| hints.mode = sys::FI_CONTEXT,
            // SAFETY: hints have all their attributes.
            |hints| unsafe { (*hints.domain_attr).mr_mode &= !sys::FI_MR_LOCAL as i32 },
            // SAFETY: as above.
            |hints| unsafe { (*hints.domain_attr).cq_data_size = 8 },
        ];
        for change in changes {
            assert_eq!(offer(change), Err(sys::FI_ENODATA));
        }
    });
    passes(&[("UNSOLICITED_WRITES", "false")], || {
        assert_eq!(offer(|_| {}), Err(sys::FI_ENODATA));
        assert!(offer(|hints| hints.mode |= sys::FI_RX_CQ_DATA).is_ok());
    });
    passes(&[("PROFILE", "p7")], || {
        assert_eq!(offer(|_| {}), Err(sys::FI_ENODATA))
    });
}

#[test]
fn direct_is_listed_first_where_it_can_serve() {
    let lists = |settings: Settings<'_>, caps: u64, expected: &[&CStr]| {
        passes(settings, || {
            let found = offers(offer(|hints| hints.caps |= caps).unwrap());
            // SAFETY: an offer names its fabric.
            let name =
                |&it: &*mut sys::fi_info| unsafe { CStr::from_ptr((*(*it).fabric_attr).name) };
            let mut fabrics: Vec<_> = found.iter().map(name).collect();
            fabrics.dedup();
            assert_eq!(fabrics, expected);
        });
    };
    lists(&[BOTH], sys::FI_HMEM, &[c"efa-direct", c"efa"]);
    lists(&[BOTH], sys::FI_TAGGED.into(), &[c"efa"]);
    lists(&[BOTH, ("GPU", "copies")], sys::FI_HMEM, &[c"efa"]);
    for lack in [OLD, ("PROFILE", "p4d"), ("UNSOLICITED_WRITES", "false")] {
        lists(&[BOTH, lack], 0, &[c"efa"]);
    }
}

#[test]
fn a_p4d_has_one_nic_beside_its_gpu_and_emulates_writes() {
    passes(&[BOTH, ("PROFILE", "p4d")], || {
        let node = Node::open(0, 0);
        assert_eq!(offers(node.info).len(), 1);
        // SAFETY: an offer has a NIC, on the PCI bus.
        let pci = unsafe { (*(*(*node.info).nic).bus_attr).attr.pci };
        assert_eq!((pci.bus_id, pci.device_id), (0x10, 0x1b));
        assert_eq!(node.option(sys::FI_OPT_EFA_EMULATED_WRITE), Ok(true));
        assert_eq!(node.option(sys::FI_OPT_EFA_EMULATED_READ), Ok(false));
    });
}

#[test]
fn options_answer_by_fabric_profile_and_release() {
    let answers = |settings: Settings<'_>, option, value: bool, refusal: Option<u32>| {
        passes(settings, || {
            assert_eq!(Node::open(0, 0).with_option(option, value).err(), refusal);
        });
    };
    let (unsupported, unknown) = (Some(sys::FI_EOPNOTSUPP), Some(sys::FI_ENOPROTOOPT));
    answers(&[], WRITE_ORDER, true, None);
    answers(&[("PROFILE", "p5en")], WRITE_ORDER, true, unsupported);
    answers(&[], MESSAGE_ORDER, true, None);
    answers(&[EFA], MESSAGE_ORDER, true, unsupported);
    answers(&[EFA, OLD], MESSAGE_ORDER, true, None);
    answers(&[("GPU", "none")], CUDA_API_PERMITTED, false, None);
    answers(&[EFA], CUDA_API_PERMITTED, false, None);
    answers(
        &[EFA, ("GPU", "copies")],
        CUDA_API_PERMITTED,
        false,
        unsupported,
    );
    answers(
        &[EFA, ("GPU", "none")],
        CUDA_API_PERMITTED,
        false,
        Some(sys::FI_EINVAL),
    );
    answers(&[EFA], HOMOGENEOUS_PEERS, true, None);
    answers(&[EFA, OLD], HOMOGENEOUS_PEERS, true, unknown);
    answers(&[], USE_UNSOLICITED_WRITE_RECV, false, unsupported);
    answers(&[EFA, OLD], USE_UNSOLICITED_WRITE_RECV, false, unknown);
    passes(&[EFA, OLD], || {
        let size = |option| Node::open(0, 0).option::<usize>(option as i32);
        assert_eq!(size(sys::FI_OPT_INJECT_MSG_SIZE), Ok(4096));
        assert_eq!(size(sys::FI_OPT_INJECT_RMA_SIZE).err(), unknown);
    });
}
