//! The number by which NCCL knows this host.
//!
//! NCCL 2.21 to 2.26 keep the `host_hash` that a topology file gives. Where NVLink spans hosts,
//! they combine the hosts' topologies, and merge those whose hash is the same.

use std::env;
use std::ffi::c_char;
use std::os::unix::ffi::OsStringExt;

use crate::system;

/// NCCL hashes no more of a host's id.
const ID_BYTES_MAX: usize = 1023;

/// How an NCCL hashes the host's id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HostHash {
    /// As releases up to 2.25 do, which have no net plugin ABI after v9.
    Before2_26,
    /// As later ones do.
    From2_26,
}

impl HostHash {
    pub(crate) fn of_this_host(self) -> u64 {
        let own = || [system::full_host_name(), system::boot_id()].map(|it| it.trim().to_owned());
        let id = env::var_os("NCCL_HOSTID").unwrap_or_else(|| own().concat().into());
        self.of(&id.into_vec())
    }

    fn of(self, id: &[u8]) -> u64 {
        let id = &id[..id.len().min(ID_BYTES_MAX)];
        match self {
            // DJB2a, over C's `char`, whose sign depends on the processor.
            Self::Before2_26 => (id.iter()).fold(5381, |hash: u64, &byte| {
                hash.wrapping_mul(33) ^ byte as c_char as u64
            }),
            Self::From2_26 => hash_by_words(id),
        }
    }
}

fn hash_by_words(id: &[u8]) -> u64 {
    let mix = |value: u64, shift: u32, factor: u64| (value ^ value >> shift).wrapping_mul(factor);
    let words = (id.chunks(8))
        .map(|bytes| (bytes.iter().rev()).fold(0, |word, &it| word << 8 | u64::from(it)));
    let (first, second) = words.fold((1 ^ id.len() as u64, 1), |(first, second), word| {
        let sum = first.wrapping_add(second);
        (
            mix(sum, 31, 0x9de6_2bbc_8cef_3ce3).wrapping_add(word),
            mix(second ^ sum, 32, 0x485c_d631_1b59_9e79),
        )
    });
    let joined = mix(first, 31, 0xbac3_bd56_2846_de6b).wrapping_add(second);
    mix(joined, 32, 0x995a_187a_14e7_b445)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What NCCL 2.21.5 and 2.26.2 make of each as `NCCL_HOSTID`, on x86-64.
    #[test]
    fn each_hash_is_that_of_its_releases() {
        for (id, old, new) in [
            ("", 0x1505, 0x75b6_431c_590e_86a2),
            ("8-letter", 0x001a_e297_869f_35ae, 0xde73_affb_9613_3453),
            ("ip-10-0-0-7", 0xbf1e_7f3d_717c_7d0a, 0x6917_e9d0_6a23_90c0),
            (
                "hôte-17.cluster.internal",
                0x52fd_27dc_07d0_348d,
                0xe1cc_b90d_e712_fbfe,
            ),
        ] {
            if id.is_ascii() || c_char::MIN != 0 {
                assert_eq!(HostHash::Before2_26.of(id.as_bytes()), old, "{id}");
            }
            assert_eq!(HostHash::From2_26.of(id.as_bytes()), new, "{id}");
        }
    }
}
