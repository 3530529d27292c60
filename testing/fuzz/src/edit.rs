//! Ways to garble bytes without knowing what they mean.

use arbitrary::{Arbitrary, Unstructured};

const CRC: crc::Crc<u32> = crc::Crc::<u32>::new(&crc::CRC_32_ISCSI);

/// A little over the longest message.
const LEN_MAX: usize = 9000;

#[derive(Arbitrary, Clone, Copy, Debug)]
pub(crate) enum Edit {
    Set {
        at: u16,
        byte: u8,
    },
    /// Finds numbers that are off by a little.
    Add {
        at: u16,
        step: u8,
    },
    /// Makes a field of up to 8 bytes all zeros or all ones.
    Saturate {
        at: u16,
        width: u8,
        ones: bool,
    },
    Word {
        at: u16,
        word: u64,
    },
    /// Changes the length. `shift` makes most lengths short, as most messages are.
    Resize {
        len: u16,
        shift: u8,
        fill: u8,
    },
}

impl Edit {
    fn apply(self, bytes: &mut Vec<u8>) {
        let place = |at: u16| usize::from(at) % bytes.len();
        let (at, new) = match self {
            Self::Set { at, byte } => (place(at), vec![byte]),
            Self::Add { at, step } => {
                let step = (step % 9).wrapping_sub(4);
                (place(at), vec![bytes[place(at)].wrapping_add(step)])
            }
            Self::Saturate { at, width, ones } => {
                let byte = if ones { u8::MAX } else { 0 };
                (place(at), vec![byte; 1 << (width % 4)])
            }
            Self::Word { at, word } => (place(at), word.to_le_bytes().into()),
            Self::Resize { len, shift, fill } => {
                return bytes.resize(1 + usize::from(len >> (shift % 16)) % LEN_MAX, fill);
            }
        };
        (bytes[at..].iter_mut().zip(new)).for_each(|(old, new)| *old = new);
    }
}

/// Gives `Some` only now and then, for a choice that usually gets the input refused early.
pub(crate) fn rarely<'a, T: Arbitrary<'a>>(
    bytes: &mut Unstructured<'a>,
) -> arbitrary::Result<Option<T>> {
    let (chance, value): (u8, T) = bytes.arbitrary()?;
    Ok((chance >= 208).then_some(value))
}

/// Neither `genuine` nor the result is empty.
pub(crate) fn garble(genuine: &[u8], edits: &[Edit]) -> Vec<u8> {
    let mut bytes = genuine.to_vec();
    edits.iter().for_each(|edit| edit.apply(&mut bytes));
    bytes
}

/// Changes to a handle or a remote buffer, which end in a checksum.
#[derive(Arbitrary, Debug)]
pub(crate) struct Tampering {
    #[arbitrary(with = rarely)]
    leaves_checksum: Option<()>,
    first: Edit,
    more: Vec<Edit>,
}

impl Tampering {
    pub(crate) fn apply<const LEN: usize>(&self, genuine: [u8; LEN]) -> [u8; LEN] {
        let mut bytes = garble(&garble(&genuine, &[self.first]), &self.more);
        bytes.resize(LEN, 0);
        let bytes = bytes.try_into().unwrap();
        if self.leaves_checksum.is_some() {
            bytes
        } else {
            with_true_checksum(bytes)
        }
    }
}

pub(crate) fn with_true_checksum<const LEN: usize>(mut envelope: [u8; LEN]) -> [u8; LEN] {
    let (contents, checksum) = envelope.split_last_chunk_mut().unwrap();
    *checksum = CRC.checksum(contents).to_le_bytes();
    envelope
}
