//! A genuine message, changed.

use std::iter;

use arbitrary::{Arbitrary, Unstructured};

use crate::edit::{Edit, garble, rarely};
use crate::world::{ID, Message};

pub(crate) fn until_empty(bytes: &mut Unstructured<'_>) -> arbitrary::Result<Vec<Forgery>> {
    iter::from_fn(|| (!bytes.is_empty()).then(|| bytes.arbitrary())).collect()
}

#[derive(Arbitrary, Debug)]
pub(crate) struct Forgery {
    /// Which genuine message it starts as, counting back from the latest.
    original: u8,
    /// Makes most originals so recent that they have not arrived yet.
    shift: u8,
    /// Most forgeries keep their original's kind, length and connection.
    #[arbitrary(with = rarely)]
    kind: Option<u8>,
    /// The genuine message whose length it takes. Few lengths suit each kind.
    #[arbitrary(with = rarely)]
    len_of: Option<u8>,
    /// The genuine message whose connection it is for.
    #[arbitrary(with = rarely)]
    id_of: Option<u8>,
    pub(crate) endpoint: u8,
    pub(crate) steps_after: u8,
    edits: Vec<Edit>,
}

impl Forgery {
    pub(crate) fn forge(&self, genuine: &[Message]) -> Vec<u8> {
        let pick = |back: u8| &genuine[genuine.len() - 1 - usize::from(back) % genuine.len()].bytes;
        let mut bytes = pick(self.original >> (self.shift % 8)).clone();
        if let Some(kind) = self.kind {
            bytes[0] = kind % 25;
        }
        if let Some(other) = self.len_of {
            bytes.resize(pick(other).len(), 0);
        }
        if let Some(other) = self.id_of {
            bytes[ID].copy_from_slice(&pick(other)[ID]);
        }
        garble(&bytes, &self.edits)
    }
}
