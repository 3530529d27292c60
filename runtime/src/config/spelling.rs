//! Guesses which variable a misspelt name was meant to be.

use strsim::damerau_levenshtein as distance;

/// `NCCL_OFI_` is not a prefix of ours, but is an easy mistake.
const PREFIXES: [&str; 3] = ["OFI_NCCL_", "MULTIRAIL_", "NCCL_OFI_"];

/// The most typos in a name whose prefix is wrong too. A higher limit would match other programs'
/// variables.
const TYPOS_MAX: usize = 2;

fn stem(name: &str) -> Option<&str> {
    PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix))
}

pub(super) fn has_our_prefix(name: &str) -> bool {
    stem(name).is_some()
}

/// The nearest of `known`, if it is near enough to have been meant.
pub(super) fn suggest(
    name: &str,
    known: impl Iterator<Item = &'static str>,
) -> Option<&'static str> {
    let name = name.trim().to_ascii_uppercase();
    let typos = |candidate: &'static str| {
        let meant = stem(candidate)?;
        let (typos, most) = match stem(&name) {
            Some(typed) => (typos_between(typed, meant), (meant.len() / 4).max(1)),
            None if name.len().abs_diff(candidate.len()) > TYPOS_MAX => return None,
            None => (distance(&name, candidate), TYPOS_MAX),
        };
        (typos <= most).then_some((typos, candidate))
    };
    known.filter_map(typos).min().map(|(_, name)| name)
}

/// Words in another order, or one left out of several, count as a typo.
fn typos_between(typed: &str, meant: &str) -> usize {
    let (typed_words, meant_words) = (sorted_words(typed), sorted_words(meant));
    let lacks_one = meant_words.len() == typed_words.len() + 1
        && typed_words.len() > 1
        && typed_words.iter().all(|word| meant_words.contains(word));
    let reworded = match lacks_one {
        true => 0,
        false => distance(&typed_words.concat(), &meant_words.concat()),
    };
    distance(typed, meant).min(reworded + 1)
}

fn sorted_words(stem: &str) -> Vec<&str> {
    let mut words: Vec<_> = stem.split('_').collect();
    words.sort_unstable();
    words
}
